"""Published baseline networks, one per file. Each is a plain `nn.Module`, like a user's custom network.

docs/networks.md says where each departs from its publication.
"""
