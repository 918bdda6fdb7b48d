"""What a view remembers of a session beyond its blocks: what was done, and the last known text of files.

It is worked out from payloads and from labels that every tag has, so sessions tagged by any release gain all of it.
"""
