from functools import partial

import paddle

from support import optest
from support.optest import Case, normal

EQUATIONS = {
    "ibnd,jbnd->bnij": [(3, 2, 4, 5), (6, 2, 4, 5)],
    "ibm,hm->ibh": [(3, 2, 5), (4, 5)],
    "lbqc,bchw->lbqhw": [(2, 3, 4, 5), (3, 5, 2, 3)],
    "i,d->id": [(3,), (4,)],
    "ij,ij->": [(3, 4), (3, 4)],
    "ij,kl->ki": [(3, 4), (2, 5)],
    "ijk->ki": [(2, 3, 4)],
    "...ij,...jk": [(5, 2, 3), (3, 4)],
    "ij,jk,kl->il": [(2, 3), (3, 4), (4, 2)],
}
CASES = [
    Case(f"einsum {equation}", partial(paddle.einsum, equation), *(normal(*s) for s in shapes))
    for equation, shapes in EQUATIONS.items()
]
test_op = optest.table(CASES)
