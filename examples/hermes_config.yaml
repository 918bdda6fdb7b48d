# Add this to ~/.hermes/config.yaml, with keepline installed in Hermes' environment and `keepline up` running.
plugins:
  enabled: [keepline]
context:
  engine: keepline
keepline:
  budget: 16000
