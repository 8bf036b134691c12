# A result between the end of its wait and its caller. See _delivery.py.


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Delivery:
    cdef object value
    # They have ended, and have not been handed over.
    cdef tuple transfers
    # Whether their call abandons them if it raises.
    cdef bint abandons

    def __dealloc__(self):
        if self.abandons and self.transfers:
            abandon(self.transfers)

    @property
    def handed_over(self):
        return self.hand_over()

    cdef object hand_over(self):
        """Returns the value, or raises the failure."""
        for transfer in self.transfers:
            (<Transfer>transfer).hand_over()
        self.transfers = ()
        return self.value


cdef inline Delivery deliver(tuple transfers, object value, bint abandons):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.transfers, delivery.value, delivery.abandons = transfers, value, abandons
    return delivery
