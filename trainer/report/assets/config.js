// A run's settings.

const SCOPES = [
  { id: "changed", label: "Keys that differ from the defaults" },
  { id: "all", label: "All keys" },
];

function configView() {
  const { config } = currentRun();
  if (!config.length) return empty("This run has no config.yaml that can be read.");
  const search = searchOf("config");
  // A search looks through the defaults too.
  const scope = search ? "all" : optionOf("keys", SCOPES, "There is no choice of keys").id;
  const pattern = matcher(search);
  const rows = config.filter(([key, value, isChanged]) => (scope === "all" || isChanged) && pattern.test(`${key}=${value}`));
  const row = ([key, value, isChanged]) => h(isChanged ? "tr.changed" : "tr", { key }, h("td.code", key), h("td.code", value));
  const scopes = Object.assign(select("keys", SCOPES, scope, {}, "scope"), { disabled: Boolean(search) });
  return [
    h("div.toolbar", searchBox("config", "Search all keys and values"), scopes),
    rows.length > 0 && h("div.card.table", h("table.config", h("tbody", rows.map(row)))),
    !rows.length && empty(search ? "No key matches." : "No key is known to differ from its default."),
  ];
}
