"""A rail of raw Ethernet frames. docs/link-layer.md has the format.

A **channel** joins our port to one of a peer's, and carries a numbered stream of **frames** each
way. A **message** is one of the striped lane's packets, its head and then its payload.

Reading downwards: `rail` (Python) -> `callbacks` -> `sending` -> `frames`; and for what comes in,
`callbacks` -> `receiving`, which hands acknowledgements to `recovery`.
"""
