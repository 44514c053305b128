"""Write calls as a C file."""

import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from collectives.nccl._call import SEND_RECV, Call
from collectives.nccl._report import communicators
from collectives.nccl._steps import Step
from collectives.nccl._trace import Unseen

_SITE = """\
/* {title} */
static ncclResult_t site_{index}(workspace *w, const ncclComm_t *comms,
    const void *operand, void *result)
{{
  const char *send = operand;
  char *recv = result;
  int rank, size;
{body}
  return ncclSuccess;
}}
"""

_ENTRY = """\
/* Call this on every rank of `world`, whose ranks are the mesh's devices in row-major order.
 * operands[i] and results[i] are separate device buffers for site_i, with their elements in
 * row-major order and a byte at least for each. Every site runs once, and has finished on return.
 * After an error, abort `world`: other ranks may be waiting for this one. */
ncclResult_t {name}(ncclComm_t world, const void *const *operands, void *const *results,
    cudaStream_t stream)
{{
  workspace w = {{.stream = stream}};
  ncclComm_t comms[{count}] = {{NULL}};
  ncclResult_t status = {name}_in(&w, comms, world, operands, results);
  ncclResult_t released = release(&w);
  for (int i = 0; i < {count} && status == ncclSuccess; i++)
    if (comms[i]) status = ncclCommDestroy(comms[i]);
  return status != ncclSuccess ? status : released;
}}
"""


def source(calls: Sequence[Call], unseen: Sequence[Unseen], name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"Plan.to_c: name={name!r} is no C identifier.\nPass one like 'run_plan'.")
    numbers = communicators(calls)
    worlds = {len(communicator.keys) for communicator in numbers}
    if len(worlds) > 1:
        raise ValueError(
            f"Plan.to_c: the plan has meshes of {sorted(worlds)} devices.\nPlan each on its own."
        )
    functions, lines = [], ["int device, devices;", "TRY(ncclCommUserRank(world, &device));"]
    lines += ["TRY(ncclCommCount(world, &devices));"]
    lines += [f"if (devices != {count}) return ncclInvalidArgument;" for count in worlds]
    for communicator, i in numbers.items():
        lines += [_table(f"color{i}", communicator.colors), _table(f"key{i}", communicator.keys)]
        lines.append(
            f"TRY(ncclCommSplit(world, color{i}[device], key{i}[device], &comms[{i}], NULL));"
        )
    for index, (site, chain) in enumerate(itertools.groupby(calls, lambda call: call.site)):
        title = _comment(", in ".join([f"{site} at {site.source}", *site.within]))
        body = _indent(_site([(call, f"comms[{numbers[call.communicator]}]") for call in chain]))
        functions.append(_SITE.format(title=title, index=index, body=body))
        lines.append(f"TRY(site_{index}(w, comms, operands[{index}], results[{index}]));")
        lines.append("TRY(release(w));")
    functions.append(
        f"static ncclResult_t {name}_in(workspace *w, ncclComm_t *comms, ncclComm_t world,\n"
        "    const void *const *operands, void *const *results)\n"
        f"{{\n{_indent([*lines, 'return ncclSuccess;'])}\n}}\n"
    )
    code = "\n".join([*functions, _ENTRY.format(name=name, count=len(numbers) or 1)])
    notes = [
        f"/* NOT INCLUDED, at {_comment(where)}: {_comment(why)} */\n" for where, why in unseen
    ]
    return "".join([*notes, _runtime_for(code), "\n", code])


def _site(chain: list[tuple[Call, str]]) -> Iterator[str]:
    """Data stays on the device, except to pass through local steps."""
    first, last = chain[0][0], chain[-1][0]
    held = first.site.dtype.itemsize * math.prod(first.site.shape)
    for call, comm in chain:
        yield f"TRY(ncclCommUserRank({comm}, &rank));"
        yield f"TRY(ncclCommCount({comm}, &size));"
        if call.before:
            yield from _on_host("send", held, call.before)
            yield "TRY(to_new_buffer(w, &send));"
        held = call.pieces[1] * call.count * call.dtype.itemsize
        direct = call is last and not call.after
        if not direct or call is not first:
            yield "recv = result;" if direct else f"TRY(allocate(w, {held}, &recv));"
        yield from _communication(call, comm)
        if call.after:
            yield from _on_host("recv", held, call.after)
            yield "TRY(to_device(w, result));" if call is last else "TRY(to_new_buffer(w, &send));"
        # Of two calls, the first ends with steps and the second starts with none.
        assert call is last or call.after


def _on_host(buffer: str, nbytes: int, steps: Sequence[Step]) -> Iterator[str]:
    yield f"TRY(to_host(w, {buffer}, {nbytes}));"
    for step in steps:
        yield f"/* {step} */"
        yield _wrapped(f"TRY({step.c()});")


def _communication(call: Call, comm: str) -> Iterator[str]:
    stride = call.count * call.dtype.itemsize

    def invoke(function: str, buffers: str, count: object, rank: object) -> str:
        middle = [str(x) for x in (call.reduction, rank) if x is not None]
        arguments = [buffers, str(count), call.datatype, *middle, comm, "w->stream"]
        return f"{function}({', '.join(arguments)})"

    if call.pairs:
        peers = dict(call.pairs), {to: source for source, to in call.pairs}
        for label, peer in zip(("to", "from"), peers, strict=True):
            yield _table(label, [peer.get(rank, -1) for rank in range(call.communicator.size)])
        send = invoke("ncclSend", "send", call.count, "to[rank]")
        recv = invoke("ncclRecv", "recv", call.count, "from[rank]")
        group = [f"if (to[rank] >= 0) GROUPED({send});", f"if (from[rank] >= 0) GROUPED({recv});"]
    elif call.function == SEND_RECV or call.exact:
        tables = {"by_sender": call.by_sender, "by_receiver": call.by_receiver}
        yield from (_table(label, values) for label, values in tables.items() if values)
        sent, received = (f"{buffer} + (size_t)peer * {stride}" for buffer in ("send", "recv"))
        if call.function != SEND_RECV:
            one = (f"send, {received}", "by_sender[peer]"), (f"{sent}, recv", "by_receiver[peer]")
            parts = [(call.function, *one[not call.by_sender])]
        else:
            out, back = "by_sender[rank] * by_receiver[peer]", "by_sender[peer] * by_receiver[rank]"
            out, back = (out, back) if call.exact else (str(call.count),) * 2
            parts = [("ncclSend", sent, out), ("ncclRecv", received, back)]
        group = ["for (int peer = 0; peer < size; peer++) {"]
        for function, buffers, count in parts:
            guard = f"if ({count} > 0) " * call.exact
            group.append(f"  {guard}GROUPED({invoke(function, buffers, count, 'peer')});")
        group.append("}")
    else:
        yield f"TRY({invoke(call.function, 'send, recv', call.count, call.root)});"
        return
    yield from ("TRY(ncclGroupStart());", *group, "TRY(ncclGroupEnd());")


def _runtime_for(code: str) -> str:
    """The head of `runtime.c`, and those of its sections that `code` needs."""
    text = resources.files(__package__).joinpath("runtime.c").read_text("utf-8")
    head, *parts = re.split(r"^/\* -- (\w+) -- \*/\n", text, flags=re.M)
    needed = ""
    for name, section in reversed(list(zip(parts[::2], parts[1::2], strict=True))):
        if re.search(rf"\b{name}\b", re.sub(r"/\*.*?\*/", "", needed + code, flags=re.S)):
            needed = section + needed
    return (head + needed).rstrip() + "\n"


def _table(name: str, values: Iterable[int]) -> str:
    return _wrapped(f"static const long long {name}[] = {{{', '.join(map(str, values))}}};")


def _wrapped(line: str) -> str:
    return textwrap.fill(line, 98, subsequent_indent="    ", break_on_hyphens=False)


def _indent(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def _comment(text: str) -> str:
    return text.replace("*/", "* /").replace("/*", "/ *")
