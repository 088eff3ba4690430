package peermetadata

import (
	"encoding/base64"
	"strings"
	"sync"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
)

const (
	// maxHeader is several times what a proxy sends.
	maxHeader = 8 << 10
	// maxRemembered bounds the bytes of the headers that a filter remembers.
	maxRemembered = 512 << 10
	// entryCost is about what a map spends on an entry.
	entryCost = 64
)

func encodeHeader(p *peer.Peer) string {
	return base64.StdEncoding.EncodeToString(peer.Marshal(p.Struct()))
}

// headerReader remembers headers by their value. By their id, one peer could rename another.
type headerReader struct {
	labels []string

	mu    sync.RWMutex
	known map[string]peer.Text
	size  int
}

func (r *headerReader) find(_ *message.Info, header *message.Header) peer.Text {
	value := header.Get(metadataHeader)
	if value == "" || len(value) > maxHeader {
		return ""
	}
	r.mu.RLock()
	text, known := r.known[value]
	r.mu.RUnlock()
	if !known {
		text = r.decode(value)
		r.remember(value, text)
	}
	return text
}

func (r *headerReader) decode(value string) peer.Text {
	encoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "="))
	var metadata structpb.Struct
	if err != nil || peer.Unmarshal(encoded, &metadata) != nil {
		return ""
	}
	p := peer.FromStruct(&metadata, r.labels)
	return p.Text()
}

func (r *headerReader) remember(value string, text peer.Text) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.known == nil || r.size > maxRemembered {
		r.known, r.size = make(map[string]peer.Text), 0
	}
	// The value is a slice of the whole head.
	r.known[strings.Clone(value)] = text
	r.size += entryCost + len(value) + len(text)
}
