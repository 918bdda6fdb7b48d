"""An HTTP proxy that gives keepline to any agent that can change its provider's base URL.

A request is admitted (`access`), read in its wire format (`formats`) and placed in a session (`hosts`, `paths`).
`managed` stores its history there. `prompts` chooses what the provider gets: the request as it came, or keepline's
prompt with the host's own copies put in (`splice`). `exchange` sends that, and has the model's calls to keepline's
tools answered (`rounds`) until there is a reply for the host. Everything that outlasts a request is in the pipeline's
log.
"""
