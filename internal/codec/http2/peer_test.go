package http2

import (
	"bytes"
	"io"
	"net"
	"slices"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// frame is a copy of what a peer read, with any CONTINUATION folded in.
type frame struct {
	http2.FrameHeader
	data     []byte
	fields   []hpack.HeaderField
	settings map[http2.SettingID]uint32
	code     http2.ErrCode
	// value is a GOAWAY's last stream or a WINDOW_UPDATE's credit.
	value uint32
}

func (f frame) ends() bool { return f.Flags.Has(http2.FlagDataEndStream) }

func (f frame) field(name string) string {
	for _, field := range f.fields {
		if field.Name == name {
			return field.Value
		}
	}
	return ""
}

// peer speaks raw frames to the codec, inside a synctest bubble.
type peer struct {
	*http2.Framer
	t       *testing.T
	sock    net.Conn
	encoder *hpack.Encoder
	encoded bytes.Buffer
	arrived chan frame
	unread  []frame
	closed  bool
}

func newPeer(t *testing.T, sock net.Conn) *peer {
	p := &peer{Framer: http2.NewFramer(sock, sock), t: t, sock: sock, arrived: make(chan frame, 1<<14)}
	p.AllowIllegalWrites = true
	p.ReadMetaHeaders = hpack.NewDecoder(defaultTableSize, nil)
	p.encoder = hpack.NewEncoder(&p.encoded)
	return p
}

// listen starts reading. Until then the codec's writes block.
func (p *peer) listen() {
	go func() {
		defer close(p.arrived)
		for {
			f, err := p.ReadFrame()
			if err != nil {
				return
			}
			p.arrived <- copyFrame(f)
		}
	}()
}

func copyFrame(from http2.Frame) frame {
	to := frame{FrameHeader: from.Header()}
	switch f := from.(type) {
	case *http2.DataFrame:
		to.data = bytes.Clone(f.Data())
	case *http2.MetaHeadersFrame:
		to.fields = f.Fields
	case *http2.RSTStreamFrame:
		to.code = f.ErrCode
	case *http2.GoAwayFrame:
		to.code, to.value, to.data = f.ErrCode, f.LastStreamID, bytes.Clone(f.DebugData())
	case *http2.WindowUpdateFrame:
		to.value = f.Increment
	case *http2.PingFrame:
		to.data = f.Data[:]
	case *http2.SettingsFrame:
		to.settings = make(map[http2.SettingID]uint32)
		for i := range f.NumSettings() {
			to.settings[f.Setting(i).ID] = f.Setting(i).Val
		}
	}
	return to
}

// catchUp lets the codec do all that it can without time passing.
func (p *peer) catchUp() {
	synctest.Wait()
	for !p.closed {
		select {
		case f, open := <-p.arrived:
			if p.closed = !open; open {
				p.unread = append(p.unread, f)
			}
		default:
			return
		}
	}
}

// take removes and returns the frames of a kind that have come for a stream.
func (p *peer) take(kind http2.FrameType, id uint32) (taken []frame) {
	p.catchUp()
	p.unread = slices.DeleteFunc(p.unread, func(f frame) bool {
		if f.Type != kind || f.StreamID != id {
			return false
		}
		taken = append(taken, f)
		return true
	})
	return taken
}

func (p *peer) one(kind http2.FrameType, id uint32) frame {
	p.t.Helper()
	taken := p.take(kind, id)
	if len(taken) != 1 {
		p.t.Fatalf("got %d %v frames on stream %d, want 1; others: %v", len(taken), kind, id, p.unread)
	}
	return taken[0]
}

func (p *peer) none(kind http2.FrameType, id uint32) {
	p.t.Helper()
	if taken := p.take(kind, id); len(taken) > 0 {
		p.t.Fatalf("unexpected %v (%v, %q)", taken[0], taken[0].code, taken[0].data)
	}
}

func (p *peer) wantReset(id uint32, code http2.ErrCode) {
	p.t.Helper()
	equal(p.t, "RST_STREAM code", p.one(http2.FrameRSTStream, id).code, code)
}

func (p *peer) wantGoAway(code http2.ErrCode) frame {
	p.t.Helper()
	f := p.one(http2.FrameGoAway, 0)
	equal(p.t, "GOAWAY code", f.code, code)
	return f
}

func (p *peer) wantStatus(id uint32, status string) frame {
	p.t.Helper()
	f := p.one(http2.FrameHeaders, id)
	equal(p.t, "status", f.field(":status"), status)
	return f
}

// body returns the DATA that has come, and whether it ended the stream.
func (p *peer) body(id uint32) (data string, ended bool) {
	for _, f := range p.take(http2.FrameData, id) {
		data, ended = data+string(f.data), f.ends()
	}
	return data, ended
}

func (p *peer) credit(id uint32) (total int) {
	for _, f := range p.take(http2.FrameWindowUpdate, id) {
		total += int(f.value)
	}
	return total
}

func (p *peer) encode(pairs ...string) []byte {
	for pair := range slices.Chunk(pairs, 2) {
		_ = p.encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	defer p.encoded.Reset()
	return bytes.Clone(p.encoded.Bytes())
}

// Writes ignore errors, since the codec may hang up on what a test sends.
func (p *peer) headers(id uint32, end bool, pairs ...string) {
	fragments := slices.Collect(slices.Chunk(p.encode(pairs...), maxFrameSize))
	_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: fragments[0], EndStream: end, EndHeaders: len(fragments) == 1})
	for i, fragment := range fragments[1:] {
		_ = p.WriteContinuation(id, i == len(fragments)-2, fragment)
	}
}

func (p *peer) data(id uint32, end bool, data string) { _ = p.WriteData(id, end, []byte(data)) }

func (p *peer) fill(id uint32, size int) {
	for chunk := range slices.Chunk(make([]byte, size), maxFrameSize) {
		_ = p.WriteData(id, false, chunk)
	}
}

func (p *peer) set(id http2.SettingID, value uint32) {
	_ = p.WriteSettings(http2.Setting{ID: id, Val: value})
}

func (p *peer) cancel(id uint32) { _ = p.WriteRSTStream(id, http2.ErrCodeCancel) }

func (p *peer) raw(text string) { _, _ = io.WriteString(p.sock, text) }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

// bubble is t.Run with a fake clock.
func bubble(t *testing.T, name string, test func(t *testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func received[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	synctest.Wait()
	select {
	case value = <-from:
	default:
		t.Fatalf("no %T has come", value)
	}
	return value
}

func nothingFrom[T any](t *testing.T, from <-chan T) {
	t.Helper()
	synctest.Wait()
	if len(from) > 0 {
		t.Fatalf("unexpected %+v", <-from)
	}
}
