package section

import "encoding/binary"

// CutInteger reads an integer that starts in the low bits of a byte, as HPACK and QPACK write
// it (RFC 7541, section 5.1). The rest is nil if there is no valid one.
func CutInteger(wire []byte, bits int) (value uint64, rest []byte) {
	if len(wire) == 0 {
		return 0, nil
	}
	limit := uint64(1)<<bits - 1
	if value = uint64(wire[0]) & limit; value < limit {
		return value, wire[1:]
	}
	const mostBytes = 9 // The sum cannot overflow.
	more, size := binary.Uvarint(wire[1:])
	if size <= 0 || size > mostBytes {
		return 0, nil
	}
	return limit + more, wire[1+size:]
}

// SkipString returns what follows a string whose length starts in those bits, or nil if it is cut short.
func SkipString(wire []byte, bits int) []byte {
	length, rest := CutInteger(wire, bits)
	if length > uint64(len(rest)) {
		return nil
	}
	return rest[length:]
}
