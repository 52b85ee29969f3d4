"""A loopback server that speaks vLLM's routes for a real tiny model, with vLLM's traps.

- The prefix cache outlives an update, unless it is cleared or salted.
- On a CPU, a tied head stays as it was unless it is sent. On a GPU, its name is unknown.
- An unknown name is a 500. An update that lacks tensors succeeds, and corrupts the model.
- Starting an update does not pause, and an update that was left open blocks the next.
- An aborted answer is a 200, and so is one that was cut at the context.
- The prompts of one request share its seed.
- The key guards only /v1, unless the server is `guarded`.
- Asleep, it neither samples nor loads weights, and after level 2 it has lost them. A request to
  wake is ignored if one of its tags is awake.
- An adapter is read from a folder. Layers with unknown names are passed over, a request that does
  not name it gets the base, and the prefix cache knows it only by its path.

It shares no code with ThinkRL.
"""

import base64
import copy
import io
import json
import socket
import threading
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

BLOCK = 128


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Engine:
    """All that a restart forgets. Each `get_` or `post_` method is a route."""

    def __init__(self, folder, settings):
        self.settings = settings
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model_class = getattr(transformers, self.config.architectures[0])
        if settings.get("load_format") == "dummy":
            self.tensors = self.model_class(self.config).state_dict()
        else:
            self.tensors = load_file(Path(folder) / "model.safetensors")
        if self.config.tie_word_embeddings and settings["device"] == "cpu":
            embeddings = self.build(self.tensors).get_input_embeddings()
            self.tensors["lm_head.weight"] = embeddings.weight.detach().clone()
            self.config.tie_word_embeddings = False
        self.model = self.build(self.tensors)
        self.text = self.config.get_text_config()
        self.context = self.text.max_position_embeddings
        self.turn = threading.Condition()
        self.label, self.group, self.received = "default", None, None
        self.is_paused = self.is_broken = False
        self.prefixes, self.running = {}, []
        self.sleeping_tags, self.adapters = set(), {}

    def build(self, tensors):
        dtype = getattr(torch, self.settings["dtype"])
        return self.model_class.from_pretrained(
            None, config=copy.deepcopy(self.config), state_dict=dict(tensors), dtype=dtype
        )

    def get_health(self):
        return None

    def get_v1_models(self):
        return {"data": [{"id": "tiny", "max_model_len": self.context}]}

    def get_server_info(self, config_format):
        model = {
            "dtype": f"torch.{self.settings['dtype']}",
            "quantization": self.settings.get("quantization"),
            "logprobs_mode": self.settings["logprobs_mode"],
        }
        backend, rank = self.settings["backend"], self.settings.get("max_lora_rank")
        config = {
            "model_config": model,
            "device_config": {"device": self.settings["device"]},
            "cache_config": {"cache_dtype": "auto"},
            "weight_transfer_config": backend and {"backend": backend},
            "lora_config": rank and {"max_lora_rank": rank, "target_modules": None},
            "parallel_config": {
                "worker_extension_cls": self.settings.get("extension", ""),
                "data_parallel_size": self.settings["num_engines"],
                "data_parallel_size_local": 1,
                "data_parallel_external_lb": self.settings.get("external_lb", False),
                "data_parallel_hybrid_lb": False,
            },
        }
        return {"vllm_config": config}

    def post_collective_rpc(self, method):
        if method != "thinkrl_gpu_uuid":
            raise Refusal(500, f"the worker has no method {method}")
        return {"results": self.settings["gpus"]}

    def get_get_world_size(self):
        return {"world_size": 1}

    def get_weight_info(self):
        return {"weight_version": self.label}

    def get_is_paused(self):
        return {"is_paused": self.is_paused}

    def post_update_weight_version(self, new_version):
        self.label = new_version

    def post_pause(self, mode="abort", clear_cache="true"):
        with self.turn:
            self.is_paused = True
            if mode == "abort":
                self.post_abort_requests()
            if clear_cache == "true" and not self.settings["keeps_cache"]:
                self.prefixes.clear()
                for request in self.running:
                    request["cache"] = None

    def post_resume(self):
        with self.turn:
            self.is_paused = False
            self.turn.notify_all()

    def post_sleep(self, level="1"):
        self.post_pause()
        if level == "2":
            self.tensors = {name: torch.zeros_like(t) for name, t in self.tensors.items()}
            self.rebuild()
        self.sleeping_tags = {"weights", "kv_cache"}

    def post_wake_up(self, tags=None):
        self.sleeping_tags -= {tags} if tags else {"weights", "kv_cache"}
        if not self.sleeping_tags:
            self.post_resume()

    def need_awake(self, *tags):
        if self.sleeping_tags & {*tags}:
            raise Refusal(400, "CUDA error: an illegal memory access was encountered")

    def post_v1_load_lora_adapter(self, lora_name, lora_path, load_inplace=False):
        self.need_awake("weights")
        if not (limit := self.settings.get("max_lora_rank")):
            raise Refusal(404, "Not Found")
        if lora_name in self.adapters and not load_inplace:
            raise Refusal(400, "the adapter has already been loaded")
        config = json.loads((Path(lora_path) / "adapter_config.json").read_text())
        if config["r"] > limit or not config["target_modules"]:
            raise Refusal(500, "the rank is greater than max_lora_rank")
        factors = load_file(Path(lora_path) / "adapter_model.safetensors")
        deltas = {}
        for name in self.tensors:
            layer = self.settings.get("lora_prefix", "base_model.model.") + name[: -len(".weight")]
            if name.endswith(".weight") and f"{layer}.lora_A.weight" in factors:
                a, b = (factors[f"{layer}.lora_{letter}.weight"] for letter in "AB")
                assert len(a) == config["r"]
                deltas[name] = b @ a * config["lora_alpha"] / config["r"]
        self.adapters[lora_name] = {"path": lora_path, "deltas": deltas}
        self.adapt(self.adapters[lora_name])
        return b"Success"

    def post_v1_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]
        return b"Success"

    def adapt(self, adapter):
        sums = {name: self.tensors[name] + delta for name, delta in adapter["deltas"].items()}
        adapter["model"] = self.build(self.tensors | sums)

    def rebuild(self):
        self.model = self.build(self.tensors)
        for adapter in self.adapters.values():
            self.adapt(adapter)

    def post_abort_requests(self):
        with self.turn:
            for request in self.running:
                request["is_aborted"] = True
            self.turn.notify_all()
            return {"aborted": len(self.running)}

    def post_init_weight_transfer_engine(self, init_info):
        limit, size = timedelta(seconds=30), init_info["world_size"]
        address = init_info["master_address"], init_info["master_port"]
        self.group = None
        store = dist.TCPStore(*address, size, False, limit, use_libuv=False)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = limit
        self.group = dist.ProcessGroupGloo(store, init_info["rank_offset"], size, options)

    def post_shutdown_weight_transfer_engine(self):
        self.group = None

    def post_start_weight_update(self):
        self.need_awake("weights")
        if self.received is not None:
            raise Refusal(500, "an update is already active")
        self.received, self.is_broken = {}, True

    def post_update_weights(self, update_info):
        received, self.received = self.received, None
        if received is None or self.group is None:
            raise Refusal(500, "no update is active")
        columns = (update_info[key] for key in ("names", "dtype_names", "shapes"))
        for name, dtype, shape in zip(*columns, strict=True):
            received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self.group.broadcast(received[name], 0).wait()
        for name in update_info["names"]:
            if name not in self.tensors or self.tensors[name].shape != received[name].shape:
                raise Refusal(500, f"there is no parameter named {name}")
        self.received = received

    def post_finish_weight_update(self, weight_version=None):
        received, self.received = self.received, None
        if received is None:
            raise Refusal(500, "no update is active")
        lost = {n: t.flip(-1) for n, t in self.tensors.items() if n != "lm_head.weight"}
        self.tensors = self.tensors | lost | received
        self.rebuild()
        self.is_broken = False
        self.label = weight_version or self.label

    def post_v1_completions(self, prompt, **options):
        self.need_awake("weights", "kv_cache")
        if options.get("model") not in (None, "tiny", *self.adapters):
            raise Refusal(404, "the model does not exist")
        prompts = prompt if prompt and isinstance(prompt[0], list) else [prompt]
        for tokens in prompts:
            if not 0 < len(tokens) < self.context or max(tokens) >= self.text.vocab_size:
                raise Refusal(400, "the prompt is empty, too long or out of vocabulary")
        return {"choices": [self.complete(tokens, options) for tokens in prompts]}

    def post_tokenize(self, prompt, add_special_tokens=True, model=None):
        tokens = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return {"count": len(tokens), "max_model_len": self.context, "tokens": tokens}

    @torch.no_grad()
    def prompt_logprobs(self, prompt):
        """They are never tempered, and the first token has none."""
        scores = self.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        pairs = zip(prompt[1:], scores, strict=False)
        return [None, *({token: {"logprob": float(row[token]), "rank": 1}} for token, row in pairs)]

    def complete(self, prompt, options):
        request = {"cache": None, "is_aborted": False, "id": object()}
        request["adapter"] = options.get("model")
        generator = torch.Generator().manual_seed(options.get("seed") or 0)
        stop_ids = set(options.get("stop_token_ids", ()))
        stop_ids |= set() if options.get("ignore_eos") else {self.text.eos_token_id}
        limit = min(options.get("max_tokens", 16), self.context - len(prompt))
        tokens, logprobs, reason = [], [], None
        with self.turn:
            self.running.append(request)
        while reason is None:
            with self.turn:
                self.turn.wait_for(lambda: not self.is_paused or request["is_aborted"])
                if request["is_aborted"]:
                    reason = "abort"
                    break
                logits = self.next_logits(prompt + tokens, request, options.get("cache_salt"))
            token, logprob = self.draw(logits, prompt + tokens, options, generator)
            tokens.append(token)
            logprobs.append(logprob)
            text = self.tokenizer.decode(tokens) if options.get("stop") else ""
            if token in stop_ids or any(stop in text for stop in options.get("stop", ())):
                reason = "stop"
            elif len(tokens) == limit:
                reason = "length"
        with self.turn:
            self.running.remove(request)
        scores = {"token_logprobs": logprobs}
        choice = {"token_ids": tokens, "logprobs": scores, "finish_reason": reason}
        if options.get("prompt_logprobs") is not None:
            choice["prompt_logprobs"] = self.prompt_logprobs(prompt)
        return choice | {"routed_experts": self.routed_experts(prompt + tokens, options)}

    def routed_experts(self, tokens, options):
        """The setting `experts` makes them up from the tokens that have been through the model."""
        if "experts" not in self.settings:
            return None
        experts = self.settings["experts"](tokens[:-1]).astype(np.uint8)
        np.save(file := io.BytesIO(), experts[options.get("routed_experts_prompt_start", 0) :])
        return base64.b64encode(file.getvalue()).decode()

    @torch.no_grad()
    def next_logits(self, tokens, request, salt):
        adapter = self.adapters.get(request["adapter"], {"model": self.model, "path": None})
        model = adapter["model"]
        if request["cache"] is None and len(tokens) > BLOCK:
            key = (None if self.settings["keeps_cache"] else salt, adapter["path"], *tokens[:BLOCK])
            if key not in self.prefixes:
                self.prefixes[key] = model(torch.tensor([tokens[:BLOCK]])).past_key_values
            request["cache"] = copy.deepcopy(self.prefixes[key])
        seen = 0 if request["cache"] is None else request["cache"].get_seq_length()
        output = model(torch.tensor([tokens[seen:]]), past_key_values=request["cache"])
        request["cache"] = output.past_key_values
        logits = output.logits[:, -1].float()
        return logits.flip(-1) if self.is_broken else logits

    def draw(self, logits, seen, options, generator):
        temperature, scores, seen = options.get("temperature", 1.0), logits, torch.tensor([seen])
        if (penalty := options.get("repetition_penalty", 1)) != 1:
            scores = transformers.RepetitionPenaltyLogitsProcessor(float(penalty))(seen, scores)
        scores = scores / (temperature or 1)
        if temperature and options.get("min_p"):
            scores = transformers.MinPLogitsWarper(options["min_p"])(seen, scores)
        if temperature and options.get("top_k"):
            scores = transformers.TopKLogitsWarper(options["top_k"])(seen, scores)
        if temperature and options.get("top_p", 1) < 1:
            scores = transformers.TopPLogitsWarper(options["top_p"])(seen, scores)
        drawn = torch.multinomial(scores.softmax(-1), 1, generator=generator)
        token = int(drawn if temperature else scores.argmax())
        reported = scores if self.settings["logprobs_mode"] == "processed_logprobs" else logits
        return token, float(reported.log_softmax(-1)[0, token])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stand_in, url = self.server.stand_in, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        arguments = dict(parse_qsl(url.query)) | json.loads(body or "{}")
        engine = stand_in.engine
        route = getattr(engine, self.command.lower() + url.path.replace("/", "_"), None)
        is_public = url.path.startswith("/v1") or url.path == "/health"
        needs_key = url.path != "/health" and (is_public or stand_in.guarded) and stand_in.key
        stand_in.requests.append((url.path, arguments))
        try:
            if needs_key and self.headers["Authorization"] != f"Bearer {stand_in.key}":
                raise Refusal(401, "Unauthorized")
            if route is None or not (is_public or stand_in.settings["dev_mode"]):
                raise Refusal(404, "Not Found")
            if url.path == "/v1/completions":
                rank = self.headers["X-data-parallel-rank"]
                if rank is not None and not 0 <= int(rank) < stand_in.settings["num_engines"]:
                    raise Refusal(400, f"data_parallel_rank {rank} is out of range")
                stand_in.sampled.append((rank, arguments))
            stand_in.before.get(url.path, lambda: None)()
            status, reply = 200, route(**arguments)
        except Exception as error:
            status, reply = getattr(error, "status", 500), {"error": {"message": str(error)}}
        content = b"" if reply is None else reply
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 512

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)


class StandIn:
    """Serves the model in `folder` from threads of this process: `with StandIn(folder) as server`.

    Attributes:
        url: Where it listens.
        before: By path, a function to call before the route. It may block, or raise a `Refusal`.
        requests: The path and arguments of each request so far.
        sampled: The data-parallel rank that each completion has asked for, and its arguments.
        settings: How it was started. `keeps_cache` ignores both clearing and salting. One model
            stands for all `num_engines`.
    """

    def __init__(self, folder, *, key=None, guarded=True, port=0, **settings):
        self.folder, self.key, self.guarded = folder, key, guarded
        self.settings = {
            "device": "cpu",
            "dtype": "float32",
            "backend": "gloo",
            "logprobs_mode": "processed_logprobs",
            "dev_mode": True,
            "keeps_cache": False,
            "num_engines": 1,
            **settings,
        }
        self.sampled = []
        self.before, self.requests, self.port, self.listener = {}, [], port, None
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.engine = Engine(self.folder, self.settings)
        self.listener = Listener(("127.0.0.1", self.port), Handler)
        self.listener.stand_in, self.listener.connections = self, []
        self.port = self.listener.server_address[1]
        threading.Thread(target=self.listener.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """As if killed: open connections break, and get no reply."""
        listener, self.listener = self.listener, None
        if listener is not None:
            listener.shutdown()
            listener.server_close()
            for connection in listener.connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self.engine.post_abort_requests()
            self.engine.group = None

    def restart(self):
        self.stop()
        self.start()
