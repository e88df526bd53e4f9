"""`conduit ui`: a page of static files, and a WebSocket that proxies its calls to the node."""
