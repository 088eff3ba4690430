package metadataexchange

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/socket"
)

// A prefix is the magic, a length of four bytes, and that many bytes of an Any which holds a Struct.
const (
	magic     = "\x3d\x23\x04\x67"
	headSize  = len(magic) + 4
	maxLength = 64 << 10

	metadataField = "x-envoy-peer-metadata"
	idField       = "x-envoy-peer-metadata-id"
)

func lazyPrefix(node *corev3.Node, labels []string) func() []byte {
	return sync.OnceValue(func() []byte {
		local := peer.Local(node, labels...)
		fields := map[string]*structpb.Value{metadataField: structpb.NewStructValue(local.Struct())}
		if node.GetId() != "" {
			fields[idField] = structpb.NewStringValue(node.GetId())
		}
		body := peer.Marshal(&anypb.Any{TypeUrl: "type.googleapis.com/google.protobuf.Struct", Value: peer.Marshal(&structpb.Struct{Fields: fields})})
		return append(binary.BigEndian.AppendUint32([]byte(magic), uint32(len(body))), body...)
	})
}

// send reports no failure. After one, TLS fails every later write, and a read may give a better reason.
func (f *filter) send(secured net.Conn) {
	f.negotiated.Inc()
	_ = secured.SetWriteDeadline(time.Now().Add(patience))
	if _, err := secured.Write(f.prefix()); err == nil {
		f.added.Inc()
	}
	_ = secured.SetWriteDeadline(time.Time{})
}

// receive takes any prefix off in, and returns "" if that names nobody. After a timeout it can be called again.
func (f *filter) receive(in *socket.Peeker) (peer.Text, error) {
	var head []byte
	var err error
	// A peer without the filter may send a single byte, and then wait.
	for len(head) < headSize && mayBePrefix(head) && err == nil {
		head, err = in.Peek(len(head) + 1)
	}
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return "", err
	case len(head) < headSize || !mayBePrefix(head):
		f.noMagic.Inc()
		return "", nil
	}
	length := binary.BigEndian.Uint32(head[len(magic):])
	if length > maxLength {
		return "", fmt.Errorf("the peer announces %d bytes of metadata, and the limit is %d", length, maxLength)
	}
	size := headSize + int(length)
	prefix, err := in.Peek(size)
	if errors.Is(err, io.EOF) {
		return "", io.ErrUnexpectedEOF
	} else if err != nil {
		return "", err
	}
	defer in.Discard(size)
	return f.decode(prefix[headSize:size]), nil
}

func mayBePrefix(head []byte) bool {
	n := min(len(head), len(magic))
	return string(head[:n]) == magic[:n]
}

func (f *filter) decode(body []byte) peer.Text {
	var packed anypb.Any
	var fields structpb.Struct
	if peer.Unmarshal(body, &packed) != nil || !packed.MessageIs(&fields) || peer.Unmarshal(packed.GetValue(), &fields) != nil {
		f.unreadable.Inc()
		return ""
	}
	p := peer.FromStruct(fields.GetFields()[metadataField].GetStructValue(), f.labels)
	return p.Text()
}
