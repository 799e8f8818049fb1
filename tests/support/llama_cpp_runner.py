"""Runs in the Python that has llama.cpp: `TASK MODEL RESULT`, with the task's arguments as JSON on its input."""

import ctypes
import json
import sys

import llama_cpp as lib
import numpy as np

CONTEXT = 2048


class Session:
    def __init__(self, path, **options):
        model_params = lib.llama_model_default_params()
        model_params.use_extra_bufts = False
        self.model = lib.llama_model_load_from_file(path, model_params)
        assert self.model, "llama.cpp cannot load the model"
        params = lib.llama_context_default_params()
        exact = {"type_k": lib.GGML_TYPE_F32, "type_v": lib.GGML_TYPE_F32, "flash_attn_type": 0}
        sizes = {"n_ctx": CONTEXT, "n_batch": CONTEXT, "n_ubatch": CONTEXT, "n_threads": 1, "n_threads_batch": 1}
        for name, value in (exact | sizes | options).items():
            setattr(params, name, value)
        self.context = lib.llama_init_from_model(self.model, params)
        assert self.context, "llama.cpp cannot make a context"

    def decode(self, ids, start=0):
        batch = lib.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for at, id in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = id, start + at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert lib.llama_decode(self.context, batch) == 0

    def logits(self, ids, start=0):
        self.decode(ids, start)
        size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.model))
        return [lib.llama_get_logits_ith(self.context, at)[:size] for at in range(len(ids))]


def logits(path, ids):
    return Session(path).logits(ids)


def embeddings(path, ids, pooled):
    pooling = lib.LLAMA_POOLING_TYPE_UNSPECIFIED if pooled else lib.LLAMA_POOLING_TYPE_NONE
    session = Session(path, embeddings=True, pooling_type=pooling)
    session.decode(ids)
    size = lib.llama_model_n_embd_out(session.model)
    if pooled:
        return lib.llama_get_embeddings_seq(session.context, 0)[:size]
    return [lib.llama_get_embeddings_ith(session.context, at)[:size] for at in range(len(ids))]


def image(path, mmproj, before, pixels, after, max_tokens):
    from llama_cpp import mtmd_cpp as mtmd

    session, params = Session(path), mtmd.mtmd_context_params_default()
    params.n_threads, params.warmup, params.flash_attn_type = 1, False, 0
    params.image_min_tokens, params.image_max_tokens = 1, max_tokens
    tower = mtmd.mtmd_init_from_file(mmproj.encode(), session.model, params)
    assert tower, "libmtmd cannot load the projector"
    pixels = np.array(pixels, np.uint8)
    data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
    bitmaps = (ctypes.c_void_p * 1)(mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data))
    chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
    text = mtmd.mtmd_input_text(marker, len(marker), False, True)
    assert mtmd.mtmd_tokenize(tower, chunks, ctypes.pointer(text), bitmaps, 1) == 0
    session.decode(before)
    end = ctypes.pointer(lib.llama_pos())
    assert mtmd.mtmd_helper_eval_chunks(tower, session.context, chunks, len(before), 0, CONTEXT, False, end) == 0
    return session.logits(after, end[0])


def quantise(path, copy, recipe):
    params = lib.llama_model_quantize_default_params()
    params.ftype = lib.LLAMA_FTYPE_ALL_F32 if recipe == "F32" else getattr(lib, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    params.nthread, params.allow_requantize = 1, True
    assert lib.llama_model_quantize(path, copy.encode(), ctypes.byref(params)) == 0
    return []


if __name__ == "__main__":
    task, path, result = sys.argv[1:]
    lib.llama_backend_init()
    tasks = {own.__name__: own for own in (logits, embeddings, image, quantise)}
    np.save(result, np.array(tasks[task](path.encode(), **json.load(sys.stdin)), np.float32))
