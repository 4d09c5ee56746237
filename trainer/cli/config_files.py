"""Read a user's config files for Hydra: also as `.yml`, and with each text key as it was typed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from trainer.base.errors import UserError
from trainer.base.secrets import redact
from trainer.cli.quoting import quote_value
from trainer.config import sources
from trainer.config.keys import CONF
from trainer.config.schema import Config
from trainer.config.text_keys import TextKey, text_key, text_keys

_SWEPT = "hydra.sweeper.params."


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra registers its file source again in a launched job, and accepts another only under this name."""

    hides_secrets = False

    def _normalize_file_name(self, filename: str) -> str:  # type: ignore[override]
        if filename.endswith((".yaml", ".yml")):
            return filename
        names = [f"{filename}.yaml", f"{filename}.yml"]
        return next((name for name in names if Path(self.path, name).is_file()), names[0])

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        try:
            result = super().load_config(config_path)
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        if Path(self.path) == CONF:
            return result
        package = result.header["package"] or config_path.rpartition("/")[0].replace("/", ".")
        package = package.removeprefix("_global_").strip(".")
        text = file.read_text(encoding="utf-8")
        tree = _as_typed(OmegaConf.to_container(result.config), yaml.compose(text, yaml.SafeLoader), package)
        result.config = OmegaConf.create(redact(tree) if self.hides_secrets else tree)
        return result


@contextmanager
def reading_config_files(*, hide_secrets: bool) -> Iterator[None]:
    """Hydra's plugins can add a source for a new scheme, but cannot replace the one for files."""
    Plugins.instance()
    registered = SourcesRegistry.instance().types
    original, registered["file"] = registered["file"], FileConfigSource
    FileConfigSource.hides_secrets = hide_secrets
    try:
        yield
    finally:
        SourcesRegistry.instance().types["file"] = original


def _as_typed(value: Any, node: yaml.Node | None, package: str, path: str = "") -> Any:
    """Restore the spelling of texts that YAML read as something else, such as the name `1.10`.

    `value` is what YAML made of `node`, which lies at `path` in a file that is merged into `package`.
    """
    key = f"{package}.{path}".strip(".")
    if isinstance(node, yaml.MappingNode) and isinstance(value, dict):
        yaml.SafeLoader("").flatten_mapping(node)
        children = {name.value: child for name, child in node.value}
        if len(children) != len(value):
            return value
        items = [
            _as_typed(item, child, package, f"{path}.{name}".lstrip("."))
            for item, (name, child) in zip(value.values(), children.items(), strict=True)
        ]
        # A reward source's name is a text too.
        return dict(zip(children if key == sources.KEY else value, items, strict=True))
    if isinstance(node, yaml.SequenceNode) and isinstance(value, list):
        return [_as_typed(item, child, package, path) for item, child in zip(value, node.value, strict=True)]
    if not isinstance(node, yaml.ScalarNode) or value is None:
        return value
    if key.startswith(_SWEPT):
        swept = key.removeprefix(_SWEPT).lstrip("+")
        return quote_value(swept, node.value) if isinstance(value, str) or text_key(swept) else value
    kind = text_key(key) or _relocated_key(package, path)
    if not kind or isinstance(value, str) or (isinstance(value, bool) and kind.refuses_booleans):
        return value
    return node.value


def _relocated_key(package: str, path: str) -> TextKey | None:
    """A defaults list may place a file elsewhere, as `names@trainer: mine` does, and the file is not told."""
    # A plain word, such as `name`, may as well be an argument of the user's function.
    if "_" not in path or package.partition(".")[0] in ("", "hydra", *Config.model_fields):
        return None
    return next((kind for key, kind in text_keys().items() if f".{key}".endswith(f".{path}")), None)
