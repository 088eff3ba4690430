package codec

// IsFieldValue reports whether text is free of the control characters that no field's value may hold.
func IsFieldValue(text string) bool {
	const ones, highBits = 0x0101010101010101, 0x8080808080808080
	// Tokens are long, so eight bytes are cleared at a time, until some may be controls.
	for ; len(text) >= 8; text = text[8:] {
		word := uint64(text[0]) | uint64(text[1])<<8 | uint64(text[2])<<16 | uint64(text[3])<<24 |
			uint64(text[4])<<32 | uint64(text[5])<<40 | uint64(text[6])<<48 | uint64(text[7])<<56
		belowSpace, isDelete := word-ones*' ', (word^(ones*0x7f))-ones
		if (belowSpace|isDelete)&^word&highBits != 0 {
			break
		}
	}
	for _, c := range []byte(text) {
		if c < ' ' && c != '\t' || c == 0x7f {
			return false
		}
	}
	return true
}
