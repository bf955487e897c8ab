"""SGLang as Dynamo's workers run it: an `Engine` in their own process, with none of SGLang's HTTP server."""

import asyncio
import signal
import sys

import launch  # noqa: F401 (it installs the plants, also in each process that the engine spawns)
import sglang
from aiohttp import web
from sglang.srt.server_args import prepare_server_args


async def serve(server_args):
    engine = sglang.Engine(server_args=server_args)

    async def generate(request):
        chunks = await engine.async_generate(**await request.json(), stream=True)
        return web.json_response([chunk async for chunk in chunks][-1])

    async def server_info(request):
        await engine.tokenizer_manager.get_internal_state()
        return web.json_response({})

    app = web.Application()
    app.add_routes([web.post("/generate", generate), web.get("/server_info", server_info)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])).start()
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stopped.set)
    print("The worker is fired up and ready", flush=True)
    await stopped.wait()
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(serve(prepare_server_args(sys.argv[1:])))
