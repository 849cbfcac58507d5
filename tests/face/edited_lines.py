"""Changing what any one line of heads.py computes changes the training. Also run under torchrun."""

import ast
import inspect
import sys

import torch

from common.distributed import gather_objects, process_group, share_of
from face import heads, partial_fc


class Editor(ast.NodeTransformer):
    """Passes each statement's value through `edit`, which changes that of the chosen line."""

    def __init__(self):
        self.chosen, self.editable = None, set()

    def visit_statement(self, node):
        if node.value is not None and not isinstance(node.value, ast.Constant):
            arguments = [ast.Constant(node.lineno), node.value]
            node.value = ast.Call(ast.Name("edit", ast.Load()), arguments, [])
        return node

    visit_Assign = visit_Return = visit_statement

    def visit_Expr(self, node):
        if isinstance(node.value, ast.Call) and node.value.args:  # such as buffer.copy_(value)
            call, first = node.value, node.value.args[0]
            call.args[0] = self.visit_statement(ast.Expr(first, lineno=node.lineno)).value
        return node

    def edit(self, line, value):
        if isinstance(value, tuple | list):
            edited = [self.edit(line, each) for each in value]
            return type(value)(*edited) if hasattr(value, "_fields") else type(value)(edited)
        if not isinstance(value, float | torch.Tensor):
            return value
        self.editable.add(line)
        if line != self.chosen:
            return value
        if isinstance(value, torch.nn.Parameter):
            return value.requires_grad_(False).add_(0.01).requires_grad_()
        if isinstance(value, float) or value.is_floating_point():
            return 0.03 * value + 0.2
        return ~value if value.dtype == torch.bool else value.flip(0)


def trained(names, **options):
    """With each margin in turn, all that two steps give."""
    for margin in [
        *names["MARGINS"].values(),
        names["Margin"],
        lambda: names["ArcFace"](8, 0.5, True),
        lambda: names["CurricularFace"](fixed_t=0.5),
    ]:
        torch.manual_seed(0)
        results = []
        shape = {"block_size": 16, "sub_centres": 2 if margin is names["Margin"] else 1}
        head = names["Head"](120, 4, margin(), focal_gamma=1.0, **shape, **options)
        for _ in range(2):
            labels, mine = torch.randint(120, (24,)), share_of(24)
            embeddings = (9 * torch.randn(24, 4)).requires_grad_()
            output = head(embeddings[mine], labels[mine])
            output.loss.backward()
            results += [*output, embeddings.grad, head.centres.grad.to_dense().clone()]
        yield torch.cat([each.detach().flatten() for each in results])


def lines_without_effect(**options):
    editor, source = Editor(), inspect.getsource(heads)
    tree = ast.fix_missing_locations(editor.visit(ast.parse(source)))
    names = {"__name__": "face.edited", "__package__": "face", "edit": editor.edit}
    exec(compile(tree, "heads.py", "exec"), names)
    stock, unaffected = list(trained(names, **options)), []
    assert all(map(torch.equal, stock, trained(vars(heads), **options)))
    assert len(editor.editable) > 35
    for line in sorted(editor.editable):
        editor.chosen = line
        are_equal = map(torch.equal, stock, trained(names, **options))
        if all(all(gather_objects(each)) for each in are_equal):
            unaffected.append(source.splitlines()[line - 1])
    return unaffected


if __name__ == "__main__":
    with process_group("cpu"):
        partial_fc.KEPT_LOGITS["cpu"] = 24 * 16  # some blocks are computed twice
        for options in ({}, {"sample_rate": 0.7}, {"sharded": False}):
            lines = lines_without_effect(**options)
            assert all("= torch.empty(" in line for line in lines), lines
        sys.stdout.write("every line counts\n")
