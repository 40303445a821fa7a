import functools
import queue
import threading
import weakref

import numpy as np

from jaxrlhf.threads import in_background


def test_the_works_arguments_are_freed_before_its_result_is_given():
    may_end = threading.Event()
    array = np.zeros(3)
    watched = weakref.ref(array)
    future = in_background(functools.partial(lambda _: may_end.wait(60), array))
    del array
    is_freed = queue.Queue()
    future.add_done_callback(lambda _: is_freed.put(watched() is None))
    may_end.set()
    assert is_freed.get(timeout=60)
