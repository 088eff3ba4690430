package admin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

func jsonOptions() protojson.MarshalOptions {
	return protojson.MarshalOptions{UseProtoNames: true, Resolver: lenientResolver{protoregistry.GlobalTypes}}
}

func writeJSON(w http.ResponseWriter, page proto.Message) *refusal {
	compact, err := jsonOptions().Marshal(page)
	return writeIndented(w, compact, err)
}

// writeFullJSON also writes the fields that are zero, such as the state LIVE.
func writeFullJSON(w http.ResponseWriter, page proto.Message) *refusal {
	options := jsonOptions()
	options.EmitDefaultValues = true
	compact, err := options.Marshal(page)
	return writeIndented(w, compact, err)
}

func writeIndented(w http.ResponseWriter, compact []byte, err error) *refusal {
	if err != nil {
		return unwritable(err)
	}
	// protojson varies its own white space on purpose, which would spoil a diff of two dumps.
	var indented bytes.Buffer
	if err := json.Indent(&indented, compact, "", " "); err != nil {
		return unwritable(err)
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintln(w, &indented)
	return nil
}

func unwritable(err error) *refusal {
	return &refusal{http.StatusInternalServerError, "the page cannot be written as JSON: " + err.Error()}
}

// lenientResolver lets an Any whose type is not linked show as its "@type" alone. Redaction
// has emptied it, so any ordinary message can stand in.
type lenientResolver struct{ *protoregistry.Types }

func (r lenientResolver) FindMessageByURL(url string) (protoreflect.MessageType, error) {
	found, err := r.Types.FindMessageByURL(url)
	if errors.Is(err, protoregistry.NotFound) {
		return (*adminv3.ConfigDump)(nil).ProtoReflect().Type(), nil
	}
	return found, err
}
