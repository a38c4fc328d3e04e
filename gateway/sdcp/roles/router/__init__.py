"""The router places each session on instances, and places it again when one of them fails.

`service` has the routes. `instances` knows who is alive, `running` keeps sessions going, and
`resting` handles those that are suspended or have ended.
"""
