"""Translates the flags of vLLM and llama.cpp (the peers), so that their command lines run here."""

from collections.abc import Collection, Mapping
from typing import Any

from chiasm.peer_flags.kinds import Alias, Noted, PeerFlag, Refused
from chiasm.peer_flags.table import PEER_FLAGS
from chiasm_core.errors import SetupError


def flags_for(settings: Collection[str]) -> dict[str, PeerFlag]:
    """The peers' flags that a command with these settings knows, by each of their spellings."""
    return {
        spelling: peer
        for peer in PEER_FLAGS
        for spelling in peer.spellings
        if (peer.setting in settings if isinstance(peer, Alias) else peer.name not in settings)
    }


def translate(given: Mapping[str, Any], settings: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """Rename settings such as max_num_seqs to Chiasm's. Also return notes on those that have no effect."""
    known = {peer.name: peer for peer in flags_for(settings).values()}
    ours = {name: value for name, value in given.items() if name not in known}
    notes = []
    for name, value in given.items():
        match known.get(name):
            case Refused() as peer:
                raise peer.refusal()
            case Noted() as peer:
                notes.append(peer.note(value))
            case Alias() as peer:
                converted, note = peer.apply(value)
                notes += [note] if note else []
                for setting, chosen in converted.items():
                    if chosen is not None and ours.setdefault(setting, chosen) != chosen:
                        own = "--" + setting.replace("_", "-")
                        raise SetupError(f"{peer.flag} is another name for {own}. Give only one of them.")
    return ours, notes
