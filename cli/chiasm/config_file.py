"""Reads `--config FILE`: flags as YAML, with an optional list of models that each have flags of their own."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

import yaml
from pydantic.fields import FieldInfo

from chiasm.peer_flags import flags_for, translate
from chiasm_core.errors import SetupError
from chiasm_core.served_models import EVERY_SETTING

NULL = "tag:yaml.org,2002:null"
MERGE = "tag:yaml.org,2002:merge"
NO_BREAK_SPACE = re.compile(r"(?m)(^[ -]*|:)\xa0")  # where YAML needs a space, as text from a web page has it
BOOLEANS = yaml.SafeLoader.bool_values


class ConfigFile:
    """A value is read as the text that would follow its flag, so YAML cannot turn the key 0123 into 83.

    Only a mapping, which stands for a flag's JSON, keeps YAML's types. No error quotes a value, which may
    be a key.
    """

    def __init__(self, path: str | os.PathLike[str], own_fields: Mapping[str, FieldInfo]) -> None:
        """`own_fields` are the command's settings. Other services' are accepted too, and left out."""
        self.path = Path(path).expanduser()
        self.own_fields = own_fields
        self.fields = EVERY_SETTING | dict(own_fields)
        self.peers = flags_for(self.fields)
        self.notes: list[str] = []  # on flags that have no effect here

    def read(self) -> dict[str, Any]:
        try:
            self.loader = yaml.SafeLoader(self.path.read_bytes())
            if found := NO_BREAK_SPACE.search(text := self.loader.buffer):
                line = text.count("\n", 0, found.end()) + 1
                raise SetupError(f"{self.path}, line {line}: replace the no-break space with a plain one.")
            if (root := self.loader.get_single_node()) is None:  # a failed export must not drop the API keys
                raise SetupError(f"{self.path} is empty.")
            given = self._settings(root)
        except OSError as error:
            raise SetupError(f"--config cannot read {self.path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            is_syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
            problem = error.problem if is_syntax else "there is a second document, or a value needs quotes"
            raise self._error(error.problem_mark, f"this is not valid YAML: {problem}") from None
        except yaml.YAMLError:
            raise SetupError(f"{self.path} is not text in UTF-8. Save it again in that encoding.") from None
        if "model" in given and "models" in given:
            raise SetupError(f"{self.path} has both `model` and `models`. List every model under `models`.")
        return {name: value for name, value in given.items() if name in self.own_fields and value is not None}

    def _settings(self, node: yaml.Node) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node.start_mark, "expected lines such as `max-model-len: 8192`")
        own_keys = [key for key, _ in node.value if key.tag != MERGE]
        self.loader.flatten_mapping(node)  # puts the pairs that `<<` merges first, so that its own win
        given, seen = {}, set()
        for key, value_node in node.value:
            name, value = self._setting(key, value_node)
            if key in own_keys:
                if name in seen:
                    raise self._error(key.start_mark, f"{key.value} is given twice")
                seen.add(name)
            given[name] = value
        return self._translated(given)

    def _setting(self, key: yaml.Node, node: yaml.Node) -> tuple[str, Any]:
        """A setting's or a peer flag's name, and its value."""
        typed = str(key.value).strip().lstrip("-").replace("_", "-").lower()
        name, peer = typed.replace("-", "_"), self.peers.get(f"--{typed}")
        switch = BOOLEANS.get(node.value.lower()) if isinstance(node, yaml.ScalarNode) else None
        if name == "models" and node.tag != NULL:
            return name, [*map(self._model, node.value if isinstance(node, yaml.SequenceNode) else [node])]
        if name in self.fields:
            if node.tag == NULL and not self.fields[name].repr:
                raise self._error(key.start_mark, f"{typed} has no value. Give one, or remove the line")
            return name, self._value(node, self.fields[name])
        if peer:
            return peer.name, None if switch is False else self._value(node, None)
        opposite = self.fields.get(name.removeprefix("no_"))
        if opposite and opposite.annotation is bool and switch is not None:
            return name.removeprefix("no_"), not switch
        if not typed.replace("-", "").replace(".", "").isalnum():  # such as `api-key=KEY`
            raise self._error(key.start_mark, "expected a flag's name, a colon, a space and a value")
        known = [*(name.replace("_", "-") for name in self.fields), *(s.lstrip("-") for s in self.peers)]
        hint = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(typed, known, 1))
        raise self._error(key.start_mark, f"there is no flag {typed}{hint}")

    def _model(self, node: yaml.Node) -> dict[str, Any]:
        return {"model": self._text(node)} if isinstance(node, yaml.ScalarNode) else self._settings(node)

    def _value(self, node: yaml.Node, field: FieldInfo | None) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == NULL else self._text(node)
        if isinstance(node, yaml.SequenceNode):
            return [value for item in node.value if (value := self._value(item, field)) is not None]
        if field and get_origin(field.annotation) is list:
            raise self._error(node.start_mark, "expected a list of words. Write NAME:KEY with no space")
        return self.loader.construct_object(node, deep=True)

    def _text(self, node: yaml.ScalarNode) -> str:
        """A scalar as it was typed, with `~/` expanded as a shell would have."""
        text = str(node.value)
        if not node.style and text.startswith(("\u201c", "\u2018")):
            raise self._error(node.start_mark, "the value is in curly quotes. Use straight ones")
        text = text if node.style else text.strip()  # YAML keeps a pasted no-break space
        return str(Path.home()) + text[1:] if text.startswith("~/") else text

    def _translated(self, given: dict[str, Any]) -> dict[str, Any]:
        nulls = {name: None for name, value in given.items() if value is None and name in self.fields}
        ours, notes = translate({name: v for name, v in given.items() if v is not None}, self.fields)
        self.notes += notes
        return nulls | ours

    def _error(self, mark: yaml.Mark | None, problem: str) -> SetupError:
        line = f", line {mark.line + 1}" if mark else ""
        return SetupError(f"{self.path}{line}: {problem}{'' if problem.endswith('?') else '.'}")
