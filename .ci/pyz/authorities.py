"""Stands in for certifi inside raytop.pyz.

The system's certificate authorities come first, as in a distribution's own requests: they include
the site's. certifi itself would also leave a copy of its list in /tmp at every run.
"""

import os

SYSTEM_BUNDLES = (
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def where():
    for path in (os.environ.get("SSL_CERT_FILE", ""), *SYSTEM_BUNDLES):
        if os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path):
            return path

    import pkgutil
    import tempfile

    # A file without a name: nobody can swap it, and it goes with the process.
    with tempfile.TemporaryFile() as copy:
        copy.write(pkgutil.get_data("certifi", "cacert.pem"))
        return f"/dev/fd/{os.dup(copy.fileno())}"
