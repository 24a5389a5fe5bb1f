"""The limits that the server enforces."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The server's limits.

    Attributes:
        max_upload_mb: The maximum request size in megabytes.
        max_queue_size: The maximum number of running and waiting POST requests.
        max_stored_images: The capacity of the LRU store of uploaded images.
        max_objects, max_predicates: The maximum numbers of names in a request.
        upload_timeout: The seconds for which a request body may stall.
        request_timeout: The seconds from the end of a request body to the response.
        allowed_hosts: The accepted host names in ``Host`` headers, or ``'*'``. The default
            prevents DNS rebinding.
        public_hosts: The ``NAME`` or ``NAME:PORT`` values at which browsers reach the server
            through a proxy. They are accepted in both ``Host`` and ``Origin`` headers.
    """

    max_upload_mb: int = 100
    max_queue_size: int = 32
    max_stored_images: int = 64
    max_objects: int = 2000
    max_predicates: int = 500
    upload_timeout: float = 15
    request_timeout: float = 300
    allowed_hosts: Sequence[str] = ('localhost', '127.0.0.1', '::1')
    public_hosts: Sequence[str] = ()
