package http2

import (
	"encoding/binary"
	"runtime"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/buffer"
)

const (
	// dataBacklog is the size, four full TLS records, at which DATA waits for the writer.
	dataBacklog = 64 << 10
	// headerBacklog is where HEADERS wait too, which takes a peer that is not reading.
	headerBacklog = 256 << 10
	// smallBatch is one TLS record, below which the writer lets others add to the batch.
	smallBatch = 16 << 10
	// lastWords is how long the reader goes on after a write has failed. What the peer
	// sent before it closed, such as a TLS alert, says more than our broken pipe does.
	lastWords = time.Second
)

// outbox holds the frames that the writer has yet to take. It has no buffer when empty.
type outbox struct {
	ready sync.Cond
	batch *buffer.Buffer
	// frames counts those in batch, and replies the control frames that the peer provoked.
	frames, replies uint32
	writing         bool
	// tailStream is set while the last frame in batch, at tailAt, is DATA that may grow.
	tailStream uint32
	tailAt     int
	err        error
}

// Write takes one frame from the Framer. It cannot fail.
func (o *outbox) Write(frame []byte) (int, error) {
	o.addFrame(len(frame))
	o.batch.B = append(o.batch.B, frame...)
	return len(frame), nil
}

// addData spares the copy that the Framer would make.
func (o *outbox) addData(id uint32, data []byte, end bool) {
	var flags http2.Flags
	if end {
		flags = http2.FlagDataEndStream
	}
	o.addFrame(frameHeaderSize + len(data))
	b := binary.BigEndian.AppendUint32(o.batch.B, uint32(len(data))<<8|uint32(http2.FrameData))
	b = binary.BigEndian.AppendUint32(append(b, byte(flags)), id)
	b = append(b, data...)
	o.batch.B = b
}

// addTunnelData joins a run of small writes into one frame while the writer is busy. Peers
// queue frames rather than bytes, and some take very many small ones for a flood.
func (o *outbox) addTunnelData(id uint32, data []byte) {
	joined := o.size() - o.tailAt - frameHeaderSize + len(data)
	if o.batch == nil || o.tailStream != id || joined > maxFrameSize {
		at := o.size()
		o.addData(id, data, false)
		o.tailStream, o.tailAt = id, at
		return
	}
	o.makeRoom(len(data))
	o.batch.B = append(o.batch.B, data...)
	binary.BigEndian.PutUint32(o.batch.B[o.tailAt:], uint32(joined)<<8|uint32(http2.FrameData))
}

func (o *outbox) addFrame(size int) {
	o.frames++
	o.tailStream = 0
	o.makeRoom(size)
}

func (o *outbox) makeRoom(size int) {
	switch {
	case o.batch == nil:
		o.batch = buffer.Get(max(size, smallBatch))
		o.ready.Signal()
	case o.size()+size > cap(o.batch.B):
		larger := buffer.Get(max(o.size()+size, dataBacklog))
		larger.B = append(larger.B, o.batch.B...)
		o.batch.Release()
		o.batch = larger
	}
}

func (o *outbox) size() int {
	if o.batch == nil {
		return 0
	}
	return len(o.batch.B)
}

func (o *outbox) isFlushed() bool { return o.batch == nil && !o.writing }

// writeLoop returns once the connection has ended and its last frames are written.
func (c *conn) writeLoop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		for c.out.batch == nil {
			if c.stopIfDrained(); c.err != nil {
				return
			}
			c.out.ready.Wait()
		}
		if c.out.size() < smallBatch && c.active > 0 {
			c.mu.Unlock()
			runtime.Gosched()
			c.mu.Lock()
		}
		if c.out.err = c.writeBatch(); c.out.err != nil {
			if c.err == nil {
				_ = c.sock.SetReadDeadline(time.Now().Add(lastWords))
			}
			return
		}
	}
}

// writeBatch gives up the lock while it writes.
func (c *conn) writeBatch() error {
	batch := c.out.batch
	c.out.batch, c.out.frames, c.out.replies, c.out.writing = nil, 0, 0, true
	c.callNextInLine()
	c.changed.Broadcast()
	c.mu.Unlock()
	err := c.opts.Panics.Do(func() error {
		_, err := c.wire.Write(batch.B)
		return err
	})
	batch.Release()
	c.mu.Lock()
	c.out.writing = err != nil // Nothing will be taken again, so the flood limits apply.
	return err
}

// queueHeaders queues the block that the encoder holds.
func (c *conn) queueHeaders(id uint32, endStream bool) {
	block := c.encoder.take()
	n := min(len(block), maxFrameSize)
	_ = c.framer.WriteHeaders(http2.HeadersFrameParam{
		StreamID: id, BlockFragment: block[:n], EndStream: endStream, EndHeaders: n == len(block),
	})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), maxFrameSize)
		_ = c.framer.WriteContinuation(id, n == len(block), block[:n])
	}
}

func (c *conn) queueReset(id uint32, code http2.ErrCode) {
	c.highestReset = max(c.highestReset, id)
	_ = c.framer.WriteRSTStream(id, code)
}

func (c *conn) queueWindowUpdate(id uint32, credit int) {
	_ = c.framer.WriteWindowUpdate(id, uint32(credit))
}

func (c *conn) queuePing(data string) {
	_ = c.framer.WritePing(false, [8]byte([]byte(data)))
}

func (c *conn) queueGoAway(lastID uint32, code http2.ErrCode, reason string) {
	_ = c.framer.WriteGoAway(lastID, code, []byte(reason))
}
