"""An HTTP proxy that gives keepline to any agent that can change its provider's base URL.

A request is admitted (`access`), read in its wire format (`formats`) and placed in a session (`hosts`, `paths`).
`managed` stores its history there. `exchange` sends the provider keepline's prompt, and answers the model's calls to
keepline's tools until there is a reply for the host. Everything that outlasts a request is in the pipeline's log.
"""
