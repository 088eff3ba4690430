package load

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const window = 1 << 30

// http2Conn works with frames, since net/http's client costs several times what the proxies do.
type http2Conn struct {
	target  Target
	streams int
	conn    net.Conn
	reader  *bufio.Reader
	framer  *http2.Framer
	// received is the bytes of DATA that have not been given back to the window.
	received uint32

	// mu guards writing, and all below.
	mu      sync.Mutex
	writer  *bufio.Writer
	encoder *hpack.Encoder
	block   bytes.Buffer
	nextID  uint32
	open    map[uint32]*http2Stream
}

type http2Stream struct {
	since   time.Time
	status  string
	missing []byte
}

// HTTP2 opens connections that have so many requests under way at a time.
func HTTP2(streams int) Dial {
	return func(target Target) (Conn, error) {
		conn, err := target.connect("h2")
		if err != nil {
			return nil, err
		}
		c := &http2Conn{
			target: target, streams: streams, conn: conn, nextID: 1, open: make(map[uint32]*http2Stream),
			reader: bufio.NewReaderSize(conn, streams<<11), writer: bufio.NewWriterSize(conn, streams<<10),
		}
		c.encoder, c.framer = hpack.NewEncoder(&c.block), http2.NewFramer(c.writer, c.reader)
		c.framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
		// The writer keeps its first error for Flush, here and below.
		_, _ = c.writer.WriteString(http2.ClientPreface)
		_ = c.framer.WriteSettings(http2.Setting{ID: http2.SettingEnablePush}, http2.Setting{ID: http2.SettingInitialWindowSize, Val: window})
		_ = c.framer.WriteWindowUpdate(0, window)
		return c, nil
	}
}

func (c *http2Conn) Close() { _ = c.conn.Close() }

func (c *http2Conn) Saturate(deadline time.Time) (replies int, err error) {
	_ = c.conn.SetDeadline(deadline.Add(patience))
	for range c.streams {
		c.queue(time.Time{})
	}
	for sent := c.streams; replies < sent; replies++ {
		if _, err := c.awaitReply(); err != nil {
			return 0, err
		}
		if time.Now().Before(deadline) {
			c.queue(time.Time{})
			sent++
		}
	}
	return replies, c.flush()
}

func (c *http2Conn) follow(due <-chan time.Time, end time.Time) (latencies []time.Duration, err error) {
	_ = c.conn.SetDeadline(end.Add(patience))
	// A request takes a slot before it is sent, and a reply is awaited for each that was.
	slots, sent := make(chan struct{}, c.streams), make(chan struct{}, c.streams)
	go func() {
		defer close(sent)
		for since := range due {
			slots <- struct{}{}
			c.queue(since)
			_ = c.flush()
			sent <- struct{}{}
		}
	}()
	for range sent {
		if err == nil {
			var since time.Time
			since, err = c.awaitReply()
			latencies = append(latencies, time.Since(since))
		}
		<-slots
	}
	return latencies, err
}

func (c *http2Conn) queue(since time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	scheme := "https"
	if c.target.TLS == nil {
		scheme = "http"
	}
	c.block.Reset()
	for _, field := range [][2]string{{":method", "GET"}, {":scheme", scheme}, {":authority", c.target.Address}, {":path", c.target.Path()}} {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]})
	}
	if c.target.Authorization != nil {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: "authorization", Value: c.target.Authorization(), Sensitive: true})
	}
	_ = c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: c.nextID, BlockFragment: c.block.Bytes(), EndHeaders: true, EndStream: true})
	c.open[c.nextID] = &http2Stream{since: since, missing: c.target.Reply}
	c.nextID += 2
}

func (c *http2Conn) flush() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.writer.Flush()
}

// awaitReply reads until a stream ends, and returns the time that was queued with it.
func (c *http2Conn) awaitReply() (time.Time, error) {
	for {
		// As h2load does, it sends what it has queued when it has nothing more to read.
		if c.reader.Buffered() == 0 {
			if err := c.flush(); err != nil {
				return time.Time{}, err
			}
		}
		frame, err := c.framer.ReadFrame()
		if err != nil {
			return time.Time{}, err
		}
		switch ended, err := c.handle(frame); {
		case err != nil:
			return time.Time{}, err
		case ended != nil:
			return ended.since, nil
		}
	}
}

func (c *http2Conn) handle(frame http2.Frame) (ended *http2Stream, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch f := frame.(type) {
	case *http2.SettingsFrame:
		if !f.IsAck() {
			err = c.framer.WriteSettingsAck()
		}
	case *http2.PingFrame:
		if !f.IsAck() {
			err = c.framer.WritePing(true, f.Data)
		}
	case *http2.GoAwayFrame:
		err = fmt.Errorf("the server sent GOAWAY with %v", f.ErrCode)
	case *http2.RSTStreamFrame:
		err = fmt.Errorf("the server reset a stream with %v", f.ErrCode)
	case *http2.MetaHeadersFrame:
		return c.advance(f.StreamID, f.PseudoValue("status"), nil, f.StreamEnded())
	case *http2.DataFrame:
		if c.received += f.Length; c.received > window/2 {
			_ = c.framer.WriteWindowUpdate(0, c.received)
			c.received = 0
		}
		return c.advance(f.StreamID, "", f.Data(), f.StreamEnded())
	}
	return nil, err
}

func (c *http2Conn) advance(id uint32, status string, data []byte, last bool) (ended *http2Stream, err error) {
	stream := c.open[id]
	if stream == nil {
		return nil, fmt.Errorf("the server answered on stream %d, which is not open", id)
	}
	if stream.status = cmp.Or(stream.status, status); stream.status != "200" {
		return nil, StatusError(stream.status)
	}
	var matches bool
	if stream.missing, matches = bytes.CutPrefix(stream.missing, data); !matches || last && len(stream.missing) > 0 {
		return nil, ErrWrongBody
	}
	if !last {
		return nil, nil
	}
	delete(c.open, id)
	return stream, nil
}
