"""TLS and proxies, through requests. Plain HTTP does without: its import is a third of --once."""

from typing import Any, Dict, Optional, Tuple, Union

import requests
from requests.adapters import HTTPAdapter

from raytop.sources.http import connection


class Adapter(HTTPAdapter):
    """An adapter and not a Session: no netrc, no cookies, no redirects."""

    def __init__(self, connector: connection.Connector, verify: Union[bool, str]) -> None:
        super().__init__(pool_maxsize=connection.KEPT_CONNECTIONS)
        self.poolmanager.pool_classes_by_scheme = connector.pools
        self._verify = verify

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager: Any = super().proxy_manager_for(proxy, **options)
        if not proxy.lower().startswith("socks"):
            manager.pool_classes_by_scheme = connection.Connector().pools
        return manager

    def get(
        self, url: str, headers: Dict[str, str], timeout: Tuple[float, float], proxy: Optional[str]
    ) -> Any:
        """Returns urllib3's response, with its body unread."""
        request = requests.PreparedRequest()
        request.prepare_method("GET")
        request.prepare_url(url, None)
        request.prepare_headers(headers)
        proxies = {url.partition(":")[0]: proxy} if proxy else {}
        return self.send(request, True, timeout, self._verify, proxies=proxies).raw


def environment_proxy(url: str) -> Optional[str]:
    return requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
