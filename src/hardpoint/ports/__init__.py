"""All that changes a network link.

A provider offers PCI functions (`offers`) and decides each one's network (`network`, `requests`) and name
(`names`). `lending` does the rest. Before a port changes, its `record` is on disk with all of its `settings`.
Then it goes into the pod (`move`), and gets its addresses and routes there (`arrival`). The return puts the
record's settings back. Every step compares before it changes, so after a kill the whole of it can simply run
again. A port that many pods share stays on the node (`parents`), and each gets a link on top of it
(`children`).

`attach` calls a provider's hooks at the right moments. The rest blocks, and knows nothing of asyncio. `links`
loads pyroute2, so `provider` imports the modules that need it only when a port is to move.
"""
