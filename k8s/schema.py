"""Writes the chart's values.schema.json from values.yaml and the settings. `make regenerate` runs it."""

import json
from pathlib import Path
from typing import Any

import yaml

from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings

CHART = Path(__file__).with_name("chiasm")
TYPES = {bool: "boolean", int: "integer", str: "string", list: "array"}
# Settings that the chart sets itself, or that have a value of their own, so `settings` may not name them.
RESERVED = {
    *("model", "models", "config", "revision", "dtype", "device", "drain_seconds", "decoders"),
    *("host", "port", "own_port", "sibling_ports", "replica_metrics"),
    *("encoder_urls", "decoder_urls", "redis_url"),
    *("secret", "api_key", "operator_key", "allowed_hosts", "files_url", "video_disk_bytes"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
}
PER_MODEL = ("model", "revision", "dtype", "settings", "helmTest", "encoder", "decoder")


def closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, "properties": properties}


STRING_MAP = {"type": "object", "additionalProperties": {"type": "string"}}
RESOURCE_NAME = {"pattern": "^(cpu|memory|ephemeral-storage|hugepages-.+|.+/.+)$"}
QUANTITIES = {"type": "object", "propertyNames": RESOURCE_NAME}
RESOURCES = closed({"requests": QUANTITIES, "limits": QUANTITIES})
# Schemas that a value's default does not imply, by the value's key.
BY_KEY: dict[str, dict[str, Any]] = {
    "accessMode": {"enum": ["ReadWriteOnce", "ReadWriteMany"]},
    "annotations": STRING_MAP,
    "dtype": {"enum": ["", "auto", "float32", "bfloat16", "float16"]},
    "headResources": RESOURCES,
    "labels": STRING_MAP,
    "nodeSelector": STRING_MAP,
    "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "replicas": {"type": "integer", "minimum": 0},
    "resources": RESOURCES,
    "settings": {"$ref": "#/definitions/settings"},
    "url": {"type": "string", "pattern": "^$|://", "not": {"pattern": "^(file|local|memory):"}},
}


def describe(default: Any, key: str = "") -> dict[str, Any]:
    if key in BY_KEY:
        return BY_KEY[key]
    if isinstance(default, dict):
        return closed({name: describe(value, name) for name, value in default.items()})
    return {"type": TYPES[type(default)]} | ({"minimum": 1} if type(default) is int else {})


def schema() -> dict[str, Any]:
    values = describe(yaml.safe_load((CHART / "values.yaml").read_text()))
    properties = values["properties"]
    name = {"type": "string", "pattern": "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"}
    entry = closed({"name": name} | {key: {"$ref": f"#/properties/{key}"} for key in PER_MODEL})
    properties["models"]["items"] = entry | {"required": ["name", "model"]}
    properties["global"] = {"type": "object"}  # Helm adds this to a subchart's values
    kinds = GatewaySettings, EncoderSettings, DecoderSettings
    fields = {field for kind in kinds for field in kind.model_fields} - RESERVED
    settings = closed({field.replace("_", "-"): {} for field in sorted(fields)})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **values,
        "definitions": {"settings": settings},
    }


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(json.dumps(schema(), indent=2) + "\n")
