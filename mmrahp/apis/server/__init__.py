"""The web page and HTTP API behind `mmrahp serve`."""

from mmrahp.apis.server.app import create_app, create_server
from mmrahp.apis.server.limits import Limits

__all__ = ['Limits', 'create_app', 'create_server']
