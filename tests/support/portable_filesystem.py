"""The `portable://` protocol, for stored fixtures that must be recognised in any checkout.

A job's identity includes its input's URL and version stamps. A local file's are its absolute path
and its timestamps, which git does not preserve. Here paths are relative to the working directory,
and the stamp is an ETag of the content, as on an object store.
"""

import hashlib
import os
from pathlib import Path

import fsspec


class PortableFileSystem(fsspec.AbstractFileSystem):
    protocol = "portable"

    def info(self, path, **_):
        path = self._strip_protocol(path)
        if os.path.isdir(path or "."):
            return {"name": path, "type": "directory", "size": 0}
        content = Path(path).read_bytes()
        etag = hashlib.sha256(content).hexdigest()
        return {"name": path, "type": "file", "size": len(content), "ETag": etag}

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        is_directory = os.path.isdir(path or ".")
        paths = [str(child) for child in sorted(Path(path).iterdir())] if is_directory else [path]
        entries = [self.info(entry_path) for entry_path in paths]
        return entries if detail else paths

    def _open(self, path, mode="rb", **_):
        return fsspec.filesystem("file").open(path, mode)


fsspec.register_implementation("portable", PortableFileSystem, clobber=True)
