"""Detects that a plugin's source code has changed since it saved a policy or an encoder."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..artifacts.stage_cache import compute_digest
from ..artifacts.weight_headers import EncoderHeader, read_metadata
from ..config.plugin_sources import find_plugin_sources
from ..config.registry import Plugin, Registry
from ..utils.errors import SettingError

logger = logging.getLogger(__name__)

# The format version covers the bundled plugins, so upgrading does not change a saved policy.
_BUNDLED_PACKAGE = "modalbridge"
_KEY_PREFIX = "source of "


def hash_plugin_sources(header: EncoderHeader, registry: Registry) -> dict[str, str]:
    """Return metadata entries with the source hash of each third-party plugin in `header`."""
    plugins = (x for x in _iter_plugins(header, registry) if x.package != _BUNDLED_PACKAGE)
    return {
        f"{_KEY_PREFIX}the {plugin.kind} {json.dumps(plugin.name)}": compute_digest(
            sorted(find_plugin_sources(plugin).get_versions().values())
        )
        for plugin in set(plugins)
    }


def warn_if_sources_changed(path: Path, header: EncoderHeader, registry: Registry) -> None:
    """Warn about each plugin in `header` whose source differs from when `path` was saved."""
    metadata = read_metadata(path)
    for key, value in hash_plugin_sources(header, registry).items():
        if metadata.get(key, value) != value:
            message = (
                "The %s has changed since %s was saved, so it may no longer behave as it was "
                "evaluated. Restore that source, or rerun the recipe."
            )
            logger.warning(message, key, path)


def _iter_plugins(header: EncoderHeader, registry: Registry) -> Iterator[Plugin]:
    tables: list[tuple[str, Any]] = [("modality", table) for table in header.modalities.values()]
    tables += [(kind, getattr(header, kind, None)) for kind in ("encoder", "memory", "agent")]
    for kind, table in tables:
        with suppress(SettingError):  # A name that several plugins share fails on loading.
            yield from [registry.get(kind, table["type"])] if table else []
