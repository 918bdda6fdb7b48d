"""Requests, replies and streams that are made from the types of the installed `openai` and `anthropic` SDKs.

No type is listed by hand, so one that an SDK adds is tested without an edit. In the order in which to read them:

walk       makes values from an SDK's annotations.
samples    has those values for each format, and some of types that nobody knows.
pairing    gives a sample what must go with it, such as a call's result.
histories  puts samples into requests and into the content of replies.
streams    makes a whole reply of that content, and its events.
ends       has the provider, and a host that calls it through the SDKs.
checks     says what must hold, and names the samples for which it does not.
"""
