"""For the Jupyter server of `kvforensics lab`. A checkpoint would keep a customer's text after its cell is cleared."""

from datetime import UTC, datetime
from typing import Any

from jupyter_server.services.contents.checkpoints import AsyncCheckpoints
from tornado.web import HTTPError


class NoCheckpoints(AsyncCheckpoints):
    async def create_checkpoint(self, contents_mgr: Any, path: str) -> dict[str, Any]:
        # JupyterLab asks for one at each save, and shows an error if it is refused.
        return {"id": "none", "last_modified": datetime.now(UTC)}

    async def list_checkpoints(self, path: str) -> list[dict[str, Any]]:
        return []

    async def restore_checkpoint(self, contents_mgr: Any, checkpoint_id: str, path: str) -> None:
        raise HTTPError(404, "kvforensics lab keeps no checkpoints")

    async def delete_checkpoint(self, checkpoint_id: str, path: str) -> None:
        raise HTTPError(404, "kvforensics lab keeps no checkpoints")
