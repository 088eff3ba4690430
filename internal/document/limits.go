package document

import (
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	maxDepth     = 200
	maxKeyLength = 1024
	// maxForeignKeys bounds one mapping in another program's format.
	maxForeignKeys = 2000
	// maxWeight bounds the bytes of a document with its aliases written out, counting
	// nodeWeight more for each node.
	maxWeight  = 64 << 20
	nodeWeight = 64
	// largestSearched bounds a text whose faulty line is searched for, which takes many parses.
	largestSearched = 1 << 20
	// responseWeight is what each byte of a discovery response adds to maxWeight. Compact JSON
	// that lists endpoints weighs 10 a byte.
	responseWeight = 16
)

func tooDeep(line int) *unreadable {
	return &unreadable{line, fmt.Sprintf("values are nested more than %d deep", maxDepth), "flatten them, and see that no anchor contains its own alias"}
}

func tooManyValues(allowance int) *unreadable {
	return &unreadable{
		cause: fmt.Sprintf("it has more than %d values, going by its punctuation", allowance/nodeWeight),
		fix:   "move large inline data to a file of its own, or resources to xDS",
	}
}

// checkTextValues refuses too many values before a parser has made a node of each, which takes
// up to a hundred times the text's size. Each follows one of the characters that it counts.
func checkTextValues(text []byte, allowance int) *unreadable {
	left := allowance / nodeWeight
	if len(text) <= left {
		return nil
	}
	for i, c := range text {
		switch c {
		case ',', ':', '[', '{', '<':
			left--
		case '-', '?':
			if i+1 < len(text) && text[i+1] <= ' ' {
				left--
			}
		}
	}
	if left < 0 {
		return tooManyValues(allowance)
	}
	return nil
}

// countWireValues returns at least the number of messages and strings in data. It takes for a
// message whatever reads as one, and so also sees into an Any.
func countWireValues(data []byte, depth int) (count int) {
	// The root and each Any below it may nest to the full depth.
	const deepest = (1 + maxPacking) * (maxDepth + 1)
	for len(data) > 0 && depth <= deepest {
		_, kind, tagSize := protowire.ConsumeTag(data)
		if tagSize < 0 {
			break
		}
		if kind == protowire.StartGroupType || kind == protowire.EndGroupType {
			data = data[tagSize:] // The library passes over an unknown group, and reads what follows.
			continue
		}
		size := protowire.ConsumeFieldValue(0, kind, data[tagSize:])
		if size < 0 {
			break
		}
		if kind == protowire.BytesType {
			inner, _ := protowire.ConsumeBytes(data[tagSize:])
			count += 1 + countWireValues(inner, depth+1)
		}
		data = data[tagSize+size:]
	}
	return count
}
