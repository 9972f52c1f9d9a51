"""An engine over HTTP. Only `api` can be imported without the `serve` extra."""
