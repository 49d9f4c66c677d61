"""The certificate for HTTPS."""

import ssl

from headrace.app.settings import Settings
from headrace.engine.errors import StartupError


def check_certificate(settings: Settings) -> None:
    """The HTTP server reads the files only once the model has loaded, which is too late to fail."""
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key:
            raise StartupError("ssl_keyfile needs ssl_certfile")
        return
    for name, path in (("ssl_certfile", certificate), ("ssl_keyfile", key)):
        if path and not path.is_file():
            raise StartupError(f"{name} {path} is not a file")

    def no_password() -> str:
        raise StartupError(f"the key in {key or certificate} is encrypted: give it decrypted")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except OSError as error:
        raise StartupError(
            f"ssl_certfile and ssl_keyfile must be a certificate and its key, in PEM: {error}"
        ) from error
