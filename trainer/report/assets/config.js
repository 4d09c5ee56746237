// A run's settings.

function configView() {
  const { config } = state.run;
  if (!config.length) return empty("This run has no config.yaml that can be read.");
  const chosen = { search: "", all: false };
  const body = h("div");
  const row = ([key, value, isChanged]) => h(isChanged ? "tr.changed" : "tr", h("td.code", key), h("td.code", value));
  const draw = () => {
    const pattern = matcher(chosen.search);
    // A search looks through the defaults too.
    const rows = config.filter(([key, value, isChanged]) => (chosen.search ? pattern.test(`${key}=${value}`) : chosen.all || isChanged));
    fill(body, rows.length ? h("div.card.table", h("table.config", h("tbody", rows.map(row)))) : empty("No key matches."));
  };
  draw();
  const scopes = [[false, "Keys that differ from the defaults"], [true, "All keys"]];
  return [
    h(
      "div.toolbar",
      searchBox("Search all keys and values", "", (text) => draw((chosen.search = text))),
      select("scope", scopes, false, (all) => draw((chosen.all = all))),
    ),
    body,
  ];
}
