"""AMX's instructions in numpy, after their descriptions in Intel's manual. Compiled code calls back into it."""

import ctypes

import numpy as np
from llvmlite import ir

from djl_python.engine.kernels.amx_tile import AmxInstructions
from djl_python.engine.kernels.emitter import ADDRESS, INT64

NAMES = "ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbsud", "tdpbf16ps"


def memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def widen(register):
    return (register.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


class MatrixUnit:
    def __init__(self):
        self.registers, self.faults = [], []
        self.callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._run)

    def _run(self, number, *operands):
        try:
            getattr(self, NAMES[number])(*operands)
        except Exception as fault:  # a CPU would raise a signal
            self.faults.append((NAMES[number], fault))

    def ldtilecfg(self, address, *_):
        config = memory(address, 64)
        widths, heights = config[16:48].view(np.uint16), config[48:]
        assert config[0] == 1 and not (config[1:16].any() or widths[8:].any() or heights[8:].any())
        assert widths.max() <= 64 and heights.max() <= 16
        self.registers = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths[:8], strict=True)]

    def tilerelease(self, *_):
        self.registers = []

    def tilezero(self, register, *_):
        self.registers[register][:] = 0

    def tileloadd64(self, register, address, stride):
        for index, row in enumerate(self.registers[register]):
            row[:] = memory(address + index * stride, len(row))

    def tilestored64(self, register, address, stride):
        for index, row in enumerate(self.registers[register]):
            memory(address + index * stride, len(row))[:] = row

    def tdpbsud(self, *registers):
        sums, signed, unsigned = self._apart(registers)
        sums.view(np.int32)[:] += self._product(signed.view(np.int8).astype(np.int32), unsigned, 4)

    def tdpbf16ps(self, *registers):
        sums, left, right = self._apart(registers)
        sums.view(np.float32)[:] += self._product(widen(left), widen(right), 2)

    def _apart(self, registers):
        assert len(set(registers)) == 3
        return (self.registers[each] for each in registers)

    def _product(self, left, right, in_a_lane):
        return np.einsum("mkj,knj->mn", *(each.reshape(len(each), -1, in_a_lane) for each in (left, right)))


UNIT = MatrixUnit()


class ModelledInstructions(AmxInstructions):
    def run(self, name, *operands):
        def as_integer(each):
            if isinstance(each, int):
                return INT64(each)
            return self.builder.ptrtoint(each, INT64) if each.type == ADDRESS else each

        kind = ir.FunctionType(ir.VoidType(), [INT64] * 4).as_pointer()
        callback = self.builder.inttoptr(INT64(ctypes.cast(UNIT.callback, ctypes.c_void_p).value), kind)
        self.builder.call(callback, list(map(as_integer, (NAMES.index(name), *operands, 0, 0, 0)))[:4])
