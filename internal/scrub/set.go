// Package scrub blanks secrets out of replies as they stream by.
package scrub

import (
	"encoding/binary"
	"slices"
	"strings"
)

// MinLength is the length of the shortest secret that is looked for. A shorter one would turn up
// by chance, and blanking it would both mangle the reply and show the client what it is.
const MinLength = 8

// blank takes the place of each byte. It is valid in a header's name, a URL, JSON and base64 alike.
const blank = 'x'

const (
	gramSize  = 4
	maxStride = 32
	// leadSize is how much of a spelling is compared to decide whether a tail is held back.
	leadSize = 3
)

// Set is the spellings of some secrets. It is safe for concurrent use.
//
// The search reads one gram in every stride bytes. No spelling is short enough to fit between
// two of those, so each occurrence has one of them among its first stride grams.
type Set struct {
	stride  int
	sieve   [1 << 16 / 64]uint64
	anchors map[uint32][]anchor

	longest int
	// leads has the starts of the spellings, up to leadSize.
	leads map[string]bool
	// opens is true of their first bytes, which saves most looks at leads.
	opens [256]bool
	// within is true of the bytes that a spelling may hold, going by their kind alone.
	within [256]bool
}

// anchor is a place in a spelling where some gram stands.
type anchor struct {
	spelling string
	offset   int
}

// span is where an occurrence starts and ends.
type span struct{ start, end int }

// NewSet leaves out the secrets that are shorter than [MinLength], and returns nil if that is all of them.
func NewSet(secrets ...string) *Set {
	var all []string
	for _, secret := range secrets {
		if len(secret) >= MinLength {
			all = append(all, spellings(secret)...)
		}
	}
	all = slices.DeleteFunc(all, func(spelling string) bool { return len(spelling) < MinLength })
	if len(all) == 0 {
		return nil
	}
	slices.Sort(all)
	all = slices.Compact(all)

	s := &Set{stride: maxStride, anchors: make(map[uint32][]anchor), leads: make(map[string]bool), within: alphabetOf(all)}
	for _, spelling := range all {
		s.stride, s.longest = min(s.stride, len(spelling)-gramSize+1), max(s.longest, len(spelling))
	}
	for _, spelling := range all {
		for offset := range s.stride {
			gram := binary.LittleEndian.Uint32([]byte(spelling[offset : offset+gramSize]))
			word, bit := sievePlace(gram)
			s.sieve[word] |= bit
			s.anchors[gram] = append(s.anchors[gram], anchor{spelling, offset})
		}
		s.opens[spelling[0]] = true
		for size := 1; size <= leadSize; size++ {
			s.leads[spelling[:size]] = true
		}
	}
	return s
}

// alphabetOf picks the first of three fixed alphabets that will do, so that it tells next to nothing of a secret.
func alphabetOf(spellings []string) (within [256]bool) {
	text := []byte(strings.Join(spellings, ""))
	for _, has := range []func(byte) bool{
		func(c byte) bool { return isAlphanumeric(c) || strings.IndexByte(`-._~+/=:|%\&#;`, c) >= 0 },
		func(c byte) bool { return c >= ' ' || c == '\t' },
		func(byte) bool { return true },
	} {
		for c := range within {
			within[c] = has(byte(c))
		}
		if !slices.ContainsFunc(text, func(c byte) bool { return !within[c] }) {
			break
		}
	}
	return within
}

func sievePlace(gram uint32) (word uint32, bit uint64) {
	hash := gram * 0x9E3779B1 >> 16
	return hash / 64, 1 << (hash % 64)
}

// find returns every occurrence in data, overlapping ones too, by their starts.
func (s *Set) find(data []byte) (found []span) {
	for at := s.stride - 1; at+gramSize <= len(data); at += s.stride {
		gram := binary.LittleEndian.Uint32(data[at:])
		if word, bit := sievePlace(gram); s.sieve[word]&bit == 0 {
			continue
		}
		for _, a := range s.anchors[gram] {
			start := at - a.offset
			if end := start + len(a.spelling); end <= len(data) && string(data[start:end]) == a.spelling {
				found = append(found, span{start, end})
			}
		}
	}
	if len(found) > 1 {
		slices.SortFunc(found, func(a, b span) int { return a.start - b.start })
	}
	return found
}

// undecided returns where the tail starts that more data could make into an occurrence.
//
// It compares only a spelling's lead. Were it to compare the whole tail, a client that can have text
// echoed would learn the secret byte by byte, from which of its guesses are held back.
func (s *Set) undecided(data []byte) int {
	start := len(data)
	for at := len(data) - 1; at >= 0 && len(data)-at < s.longest && s.within[data[at]]; at-- {
		if s.opens[data[at]] && s.leads[string(data[at:min(at+leadSize, len(data))])] {
			start = at
		}
	}
	return start
}
