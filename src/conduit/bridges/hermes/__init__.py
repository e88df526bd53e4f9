"""The bridge to a Hermes gateway.

`bridge` reconnects and reports. `session` runs one connection: a `bot` per profile, which runs each
`turn` in one of the `dialects`, and a `relay` channel per outbox, which feeds `outbox`.
"""
