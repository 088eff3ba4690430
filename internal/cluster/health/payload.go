package health

import (
	"bytes"
	"encoding/hex"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

func compilePayload(s compile.Scope, cfg *corev3.HealthCheck_Payload) []byte {
	if cfg.GetText() == "" {
		return cfg.GetBinary()
	}
	data, err := hex.DecodeString(cfg.GetText())
	if err != nil {
		s.Field("text").Fail("the text is not hexadecimal", `write two digits for each byte, as in "6f6b" for "ok", or use binary, which takes base64`)
	}
	return data
}

// compilePayloads leaves out the empty ones. s is the list's position.
func compilePayloads(s compile.Scope, list []*corev3.HealthCheck_Payload) (blocks [][]byte) {
	for i, cfg := range list {
		if block := compilePayload(s.Index(i), cfg); len(block) > 0 {
			blocks = append(blocks, block)
		}
	}
	return blocks
}

// search looks through a stream for blocks, in order, with anything between them.
type search struct {
	missing [][]byte
	// tail is as much of the stream as could begin the next block.
	tail []byte
}

func (s *search) done() bool { return len(s.missing) == 0 }

func (s *search) feed(chunk []byte) {
	if s.done() {
		return
	}
	rest := append(s.tail, chunk...) //nolint:gocritic // tail is rebuilt from it below
	for ; !s.done(); s.missing = s.missing[1:] {
		_, after, found := bytes.Cut(rest, s.missing[0])
		if !found {
			s.tail = append(s.tail[:0], rest[max(len(rest)-len(s.missing[0])+1, 0):]...)
			return
		}
		rest = after
	}
}
