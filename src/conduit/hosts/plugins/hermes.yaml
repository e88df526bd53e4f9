# Written by `conduit install`, which overwrites it. source: agent-conduit
name: conduit
version: "1"
description: Wakes an idle session when another agent sends it a message
