package document

import (
	"bytes"
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
)

func decodeBinary(data []byte, into proto.Message, allowance int) *unreadable {
	if most := allowance / nodeWeight; countWireValues(data, 0) > most {
		return &unreadable{cause: fmt.Sprintf("it has more than %d values", most), fix: "move resources to xDS"}
	}
	if err := (proto.UnmarshalOptions{RecursionLimit: maxDepth}).Unmarshal(data, into); isTooDeep(err) {
		return tooDeep(0)
	} else if err != nil {
		return &unreadable{
			cause: fmt.Sprintf("it is not a binary %s", proto.MessageName(into)),
			fix:   "if it is text, end its name in .yaml, .json or .pb_text",
		}
	}
	return nil
}

// isTooDeep goes by the text, since the library exports no such error.
func isTooDeep(err error) bool {
	return err != nil && strings.HasSuffix(err.Error(), "recursion depth")
}

// decodeCanonicalJSON reads JSON that needs no leniency, in a fraction of the memory that
// a tree of nodes takes. If it reports false, into is empty.
func decodeCanonicalJSON(data []byte, into proto.Message) bool {
	if (protojson.UnmarshalOptions{RecursionLimit: maxDepth}).Unmarshal(data, into) != nil {
		proto.Reset(into)
		return false
	}
	return true
}

func decodeProtoText(text []byte, into proto.Message, allowance int) *unreadable {
	if len(bytes.TrimSpace(text)) == 0 {
		return emptyFile()
	}
	if failure := checkTextValues(text, allowance); failure != nil {
		return failure
	}
	err := prototext.UnmarshalOptions{RecursionLimit: maxDepth}.Unmarshal(text, into)
	if err == nil {
		return nil
	} else if isTooDeep(err) {
		return tooDeep(0)
	}
	// The library's message quotes the input, so only its position and kind are kept.
	failure := &unreadable{cause: "this is not valid in the protobuf text format", fix: "check the syntax and the kind of each value"}
	_, position, _ := strings.Cut(err.Error(), "(line ")
	var column int
	if _, scanErr := fmt.Sscanf(position, "%d:%d", &failure.line, &column); scanErr != nil {
		return failure
	}
	switch {
	case strings.Contains(position, "): unknown field"):
		failure.cause, failure.fix = fmt.Sprintf("the field at column %d is unknown", column), "correct its name or remove it"
	case strings.Contains(position, "): unable to resolve"):
		failure.cause, failure.fix = fmt.Sprintf("the type at column %d is not supported", column), "correct its name or remove it"
	}
	return blameForeignText(text, failure)
}
