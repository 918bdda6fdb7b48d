"""`keepline mcp`."""

from typing import Annotated

import typer

from keepline.cli.connect import deployment
from keepline.cli.options import Config, Data, Url

commands = typer.Typer()


@commands.command()
def mcp(
    agent: Annotated[str, typer.Option(help="The agent whose session is served.")],
    session: Annotated[str, typer.Option(help="The session. The model can read only it and its space.")],
    url: Url = None,
    data: Data = None,
    config: Config = None,
) -> None:
    """Serve keepline_expand and keepline_search for one session, as an MCP server over stdio."""
    import anyio
    from msgspec.structs import asdict

    from keepline.client.integrations.link import Link, missing_extra
    from keepline.schemas.errors import KeeplineError
    from keepline.schemas.limits import MAX_BUDGET
    from keepline.schemas.subjects import Scope

    try:
        from keepline.client.integrations.mcp_server import serve
    except ImportError as error:
        raise KeeplineError("unavailable", str(missing_extra("mcp", error))) from None
    Scope.named(agent, session)
    with deployment(url, data, config).running() as settings:
        anyio.run(serve, Link(MAX_BUDGET, settings.url, connect_options=asdict(settings.nats)), agent, session)
