package jwks

// Parse reads a key set for a caller that gets the document by itself. It returns previous,
// which may be nil, if that came from the same document.
func Parse(document []byte, previous *Set) (*Set, error) { return parseSet(document, previous) }
