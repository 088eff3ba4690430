package http2

import (
	"encoding/binary"
	"errors"
	"io"

	"golang.org/x/net/http2"
)

// readLoop handles frames until the connection ends. It returns io.EOF only if the peer
// closed between two of them.
func (c *conn) readLoop() error {
	for first := true; ; first = false {
		if !c.block.incomplete { // Within a block, the side's Read keeps the time.
			c.in.await()
		}
		head, err := c.framer.ReadFrameHeader()
		switch {
		case err != nil:
			return c.framerError(err)
		case first && (head.Type != http2.FrameSettings || head.Flags.Has(http2.FlagSettingsAck)):
			return protocolError("the first frame is not SETTINGS")
		}
		// The frames that carry messages are read in place: the Framer would copy each.
		switch head.Type {
		case http2.FrameData:
			err = c.readData(head)
		case http2.FrameHeaders, http2.FrameContinuation:
			err = c.readHeaders(head)
		default:
			err = c.readControl(head)
		}
		if err != nil {
			return err
		}
	}
}

// apply runs a frame's handler under the lock.
func (c *conn) apply(handle func() error) error {
	unsettled, err := c.handleLocked(handle)
	if unsettled {
		c.side.settle()
	}
	return err
}

func (c *conn) handleLocked(handle func() error) (unsettled bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock() // After a panic, run needs the lock to end the connection.
	if err = c.err; err == nil {
		c.clock.heardFromPeer = true
		err = handle()
	}
	if err == nil {
		err = c.checkFloods()
	}
	unsettled, c.unsettled = c.unsettled, false
	return unsettled, err
}

func (c *conn) framerError(err error) error {
	var code http2.ConnectionError
	switch {
	case errors.Is(err, http2.ErrFrameTooLarge):
		return &connError{http2.ErrCodeFrameSize, "a frame is too large, or the peer does not speak HTTP/2"}
	case !errors.As(err, &code):
		return err
	case c.framer.ErrorDetail() != nil:
		return &connError{http2.ErrCode(code), c.framer.ErrorDetail().Error()}
	}
	return &connError{http2.ErrCode(code), "a frame is invalid"}
}

// readPayload returns a frame's content without padding. It is valid until the next read.
func (c *conn) readPayload(head http2.FrameHeader) ([]byte, error) {
	if head.StreamID == 0 {
		return nil, protocolError(head.Type.String() + " on stream 0")
	}
	payload, err := c.in.take(int(head.Length))
	if err != nil {
		return nil, withinFrame(err)
	}
	// DATA and HEADERS use the same bit.
	if head.Type == http2.FrameContinuation || !head.Flags.Has(http2.FlagDataPadded) {
		return payload, nil
	}
	if len(payload) == 0 || int(payload[0]) >= len(payload) {
		return nil, protocolError("padding is longer than its frame")
	}
	return payload[1 : len(payload)-int(payload[0])], nil
}

func withinFrame(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (c *conn) readData(head http2.FrameHeader) error {
	data, err := c.readPayload(head)
	if err != nil {
		return err
	}
	end := head.Flags.Has(http2.FlagDataEndStream)
	if err := c.countEmptyFrame(len(data) == 0 && !end); err != nil {
		return err
	}
	return c.apply(func() error {
		c.returnConnCredit(int(head.Length))
		switch s := c.streams[head.StreamID]; {
		case s != nil:
			s.receiveData(data, int(head.Length), end)
		case c.isUnopened(head.StreamID):
			return protocolError("DATA on an idle stream")
		case head.StreamID > c.highestReset:
			c.refuse(head.StreamID, http2.ErrCodeStreamClosed)
		}
		return nil
	})
}

func (c *conn) readHeaders(head http2.FrameHeader) error {
	b := &c.block
	if head.Type == http2.FrameHeaders {
		b.begin(head.StreamID, head.Flags.Has(http2.FlagHeadersEndStream))
	}
	fragment, err := c.readPayload(head)
	if err != nil {
		return err
	}
	if head.Type == http2.FrameHeaders && head.Flags.Has(http2.FlagHeadersPriority) {
		const prioritySize = 5
		if len(fragment) < prioritySize {
			return &connError{http2.ErrCodeFrameSize, "HEADERS is too short for its priority"}
		}
		if binary.BigEndian.Uint32(fragment)&maxStreamID == head.StreamID {
			b.reject(badFraming)
		}
		fragment = fragment[prioritySize:]
	}
	last := head.Flags.Has(http2.FlagHeadersEndHeaders)
	if err := c.countEmptyFrame(len(fragment) == 0 && !last); err != nil {
		return err
	}
	if err := b.add(fragment, last); err != nil || !last {
		return err
	}
	c.side.inspect(b)
	return c.apply(func() error { return c.side.headers(b) })
}

// headersWithoutStream judges a block that neither opens a stream nor finds one.
func (c *conn) headersWithoutStream(id uint32) error {
	switch {
	case c.isUnopened(id):
		return protocolError("HEADERS on a stream that the peer may not open")
	case id > c.highestReset:
		return &connError{http2.ErrCodeStreamClosed, "HEADERS on a closed stream"}
	}
	c.countChatter()
	return nil
}

func (c *conn) readControl(head http2.FrameHeader) error {
	frame, err := c.framer.ReadFrameForHeader(head)
	if err == nil {
		return c.apply(func() error { return c.handleControl(frame) })
	}
	if _, ok := errors.AsType[http2.StreamError](err); ok && head.Type == http2.FrameWindowUpdate {
		return c.apply(func() error { return c.handleWindowUpdate(head.StreamID, 0) })
	}
	return c.framerError(withinFrame(err))
}

func (c *conn) handleControl(frame http2.Frame) error {
	if c.isChatter(frame.Header()) {
		c.countChatter()
	}
	switch f := frame.(type) {
	case *http2.SettingsFrame:
		return c.handleSettings(f)
	case *http2.WindowUpdateFrame:
		return c.handleWindowUpdate(f.StreamID, int64(f.Increment))
	case *http2.PingFrame:
		c.handlePing(f)
	case *http2.RSTStreamFrame:
		if c.isUnopened(f.StreamID) {
			return protocolError("RST_STREAM on an idle stream")
		}
		if s := c.streams[f.StreamID]; s != nil {
			s.fail(peerReset(f.ErrCode))
		}
	case *http2.GoAwayFrame:
		c.side.peerGoingAway(f.LastStreamID, f.ErrCode)
	case *http2.PriorityFrame:
		if f.StreamDep == f.StreamID {
			return protocolError("a stream depends on itself")
		}
		return c.countPriority()
	case *http2.PriorityUpdateFrame:
		return c.countPriority()
	case *http2.PushPromiseFrame:
		return protocolError("PUSH_PROMISE is not allowed")
	}
	return nil
}

// refuse answers the peer's frame with RST_STREAM.
func (c *conn) refuse(id uint32, code http2.ErrCode) {
	c.out.replies++
	c.countChatter()
	c.queueReset(id, code)
}
