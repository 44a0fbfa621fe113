"""A Windows program that holds MCP messages and writes minidumps of itself.

Usage: python.exe windows_program.py FOLDER. It leaves full.dmp, small.dmp and report.json there.
"""

import ctypes
import hashlib
import json
import msvcrt
import os
import sys
from ctypes import wintypes
from pathlib import Path

TEXTS = ["hello", "안녕하세요 🌍", 'a "quote" \\ and {braces}', "X" * 10_000]
WITH_FULL_MEMORY = 2


def hold(message, encoding):
    """A buffer with the message as a text-mode stream would carry it, and its description."""
    text = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False, separators=(",", ":"))
    buffer = ctypes.create_string_buffer(f"{text}\r\n".encode(encoding))
    digest = hashlib.sha256(text.encode()).hexdigest()
    return buffer, {"sha256": digest, "address": ctypes.addressof(buffer), "encoding": encoding}


def write_dump(path, kind):
    write = ctypes.windll.dbghelp.MiniDumpWriteDump
    write.argtypes = [wintypes.HANDLE, wintypes.DWORD] * 2 + [wintypes.LPVOID] * 3
    with open(path, "wb") as file:
        this_process, handle = wintypes.HANDLE(-1), msvcrt.get_osfhandle(file.fileno())
        if not write(this_process, os.getpid(), handle, kind, None, None, None):
            raise ctypes.WinError()


held = []
for index in range(64):
    text, encoding = TEXTS[index % 4], ["utf-8", "utf-16le"][index // 4 % 2]
    params = {"name": "echo", "arguments": {"message": text}}
    held.append(hold({"id": index, "method": "tools/call", "params": params}, encoding))
    held.append(
        hold({"id": index, "result": {"content": [{"type": "text", "text": text}]}}, encoding)
    )

folder = Path(sys.argv[1])
write_dump(folder / "full.dmp", WITH_FULL_MEMORY)
write_dump(folder / "small.dmp", 0)
report = {"pid": os.getpid(), "messages": [description for _, description in held]}
(folder / "report.json").write_text(json.dumps(report))
