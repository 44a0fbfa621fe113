"""make_isf.py BTF KALLSYMS VERSION OUT.json: a symbol file in the shape that dwarf2json gives.

The inputs are copies of a running kernel's /sys/kernel/btf/vmlinux, /proc/kallsyms and
/proc/version. OUT.json.xz is written too.
"""

import base64
import json
import lzma
import struct
import sys
from pathlib import Path

LINKED_TEXT = 0xFFFFFFFF81000000
FIXED_SIZE = {1: 4, 3: 12, 14: 4, 17: 4}
ITEM_SIZE = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}
COMPOUND = {4: "struct", 5: "union"}
ALIASES = {8, 9, 10, 11, 18}


def read_types(btf):
    header, types_at, types_size, strings_at = struct.unpack_from("<4xIIII", btf)

    def text(offset):
        start = header + strings_at + offset
        return btf[start : btf.index(0, start)].decode()

    types, at = [("void", 0, 0, [])], header + types_at
    while at < header + types_at + types_size:
        name, info, size_or_type = struct.unpack_from("<III", btf, at)
        kind, count = info >> 24 & 0x1F, info & 0xFFFF
        body = btf[at + 12 : at + 12 + FIXED_SIZE.get(kind, 0) + count * ITEM_SIZE.get(kind, 0)]
        rows = struct.iter_unpack("<III", body) if kind in COMPOUND else []
        members = [(text(key), of, (bits & 0xFFFFFF) // 8) for key, of, bits in rows]
        types.append((text(name) or f"unnamed_{len(types):x}", kind, size_or_type, members))
        at += 12 + len(body)
    return types


def user_types(types):
    def reference(number):
        name, kind, target, _ = types[number]
        if kind in ALIASES:
            return reference(target)
        return {"kind": COMPOUND.get(kind, "base"), "name": name}

    def fields(members):
        for index, (name, of, offset) in enumerate(members):
            field = {"type": reference(of), "offset": offset}
            yield name or f"unnamed_field_{index}", field if name else {**field, "anonymous": True}

    return {
        name: {"size": size, "fields": dict(fields(members)), "kind": COMPOUND[kind]}
        for name, kind, size, members in reversed(types)
        if kind in COMPOUND
    }


btf, kallsyms, version, out = map(Path, sys.argv[1:])
rows = (line.split() for line in kallsyms.read_text().splitlines())
running = {name: int(address, 16) for address, _, name, *_ in rows}
slide = running["_stext"] - LINKED_TEXT
symbols = {name: {"address": at - slide} for name, at in running.items() if at >= slide}
symbols["linux_banner"]["constant_data"] = base64.b64encode(version.read_bytes() + b"\0").decode()
isf = {"user_types": user_types(read_types(btf.read_bytes())), "symbols": symbols}
document = json.dumps({"metadata": {"format": "6.2.0"}, "base_types": {}, "enums": {}, **isf})
out.write_text(document)
Path(f"{out}.xz").write_bytes(lzma.compress(document.encode(), preset=0))
