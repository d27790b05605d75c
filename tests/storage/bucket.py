"""A stand-in for Google Cloud Storage: the real gcsfs client, whose requests a dict answers."""

import contextlib
import itertools
import json as jsonlib
import socket
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend

_HOST = "http://stand-in.invalid"  # It is never looked up.
_OFFLINE = {
    "GCSFS_NO_TELEMETRY": "1",  # Or a new client asks the metadata server where it runs.
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
    "NO_GCE_CHECK": "true",
    "EPATH_USE_TF": "0",
}


class Bucket:
    """Answers those calls of the JSON API that gcsfs makes for gs://bucket."""

    def __init__(self):
        self.objects, self.refusal = {}, None
        self._uploads, self._numbers = {}, itertools.count()

    def answer(self, method, url, query, headers, data):
        """Returns a status, headers, and bytes or JSON."""
        if self.refusal:
            return self.refusal, {}, {"error": {"message": "No access."}}
        if url in self._uploads:
            name, content = self._uploads[url]
            content += bytes(data or b"")
            if headers["Content-Range"].endswith("/*"):
                return 308, {"Range": f"bytes=0-{len(content) - 1}"}, b""
            return self._put(name, content)
        parts = urlsplit(url)
        query |= {key: value for key, (value,) in parse_qs(parts.query).items()}
        bucket, _, rest = parts.path.partition("/v1/b/")[2].partition("/")
        name = unquote(rest.removeprefix("o/"))
        if bucket != "bucket":
            return 404, {}, b""
        if query.get("uploadType") == "resumable":
            place = f"{_HOST}/uploads/{next(self._numbers)}"
            self._uploads[place] = query["name"], bytearray()
            return 200, {"Location": place}, b""
        if query.get("uploadType") == "multipart":
            _, about, content = bytes(data).split(b"\n\n", 2)
            name = jsonlib.loads(about.partition(b"\n")[0])["name"]
            return self._put(name, content.rpartition(b"\n--")[0])
        if rest in ("", "o"):
            return 200, {}, self._listing(query.get("prefix") or "") if rest else {"name": bucket}
        if name not in self.objects:
            return 404, {}, b""
        if method == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if query.get("alt") != "media":
            return 200, {}, self._about(name)
        first, last = headers.get("Range", "0-").removeprefix("bytes=").split("-")
        return 200, {}, self.objects[name][int(first) : int(last) + 1 if last else None]

    def _put(self, name, content):
        self.objects[name] = bytes(content)
        return 200, {}, self._about(name)

    def _about(self, name):
        return {"bucket": "bucket", "name": name, "size": str(len(self.objects[name]))}

    def _listing(self, prefix):
        inside = [name[len(prefix) :] for name in sorted(self.objects) if name.startswith(prefix)]
        return {
            "kind": "storage#objects",
            "items": [self._about(prefix + name) for name in inside if "/" not in name],
            "prefixes": sorted({f"{prefix}{n.partition('/')[0]}/" for n in inside if "/" in n}),
        }


def _never(*_, **__):
    pytest.fail("This would have left the process.")


def _local_only(method):
    def guarded(checkpointer, folder, *arguments):  # TensorStore has sockets of its own.
        return _never() if "://" in str(folder) else method(checkpointer, folder, *arguments)

    return guarded


@contextlib.contextmanager
def serving():
    """Yields the `Bucket` behind gs://bucket. No credentials are sought and no socket connects."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _OFFLINE.items():
            patch.setenv(name, value)
        for name in ("connect", "connect_ex"):
            patch.setattr(socket.socket, name, _never)
        patch.setattr(socket, "getaddrinfo", _never)
        patch.setattr("google.auth.default", _never)
        for name in ("save", "restore"):
            patch.setattr(ocp.Checkpointer, name, _local_only(getattr(ocp.Checkpointer, name)))
        from gcsfs import core, retry

        class Client(core.GCSFileSystem):
            cachable = False
            _set_session = _never

            async def _request(self, method, path, *args, headers=None, json=None, data=None, **kw):
                url = self._format_path(path, args)
                status, replied, body = bucket.answer(method, url, kw, headers or {}, data)
                body = body if isinstance(body, bytes) else jsonlib.dumps(body).encode()
                retry.validate_response(status, body, path, args)
                return status, replied, None, body

        bucket, client = Bucket(), Client(token="anon", endpoint_url=_HOST)
        patch.setattr(fsspec, "filesystem", _never)
        patch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: client)
        yield bucket
