package http3

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/quicvarint"

	"github.com/sendling/sendling/internal/codec"
)

// The types of unidirectional streams.
const (
	streamControl = iota
	streamPush
	streamEncoder
	streamDecoder
)

const settingExtendedConnect = 0x8

// session is what a server and a client have in common: the streams that are not requests.
type session struct {
	*Conn
	opts *codec.Options
	// peerGoingAway is nil for a server, to which a GOAWAY speaks only of pushes.
	peerGoingAway func(id uint64) error
	// tasks all end with the connection.
	tasks   sync.WaitGroup
	control *quic.SendStream
	opened  [streamDecoder + 1]atomic.Bool
	breach  atomic.Pointer[connError]

	// settled is closed once the peer's settings have come, and with them extendedConnect.
	settled         chan struct{}
	extendedConnect bool
}

// start sends our settings. Leaving those of QPACK at zero forbids the peer a dynamic table.
func (s *session) start(settings []byte) {
	var err error
	if s.control, err = s.quic.OpenUniStream(); err != nil {
		s.punish(&connError{codeStreamCreationError, "there is no room for a control stream"})
		return
	}
	s.sendControl(appendFrame([]byte{streamControl}, frameSettings, settings))
	s.tasks.Go(func() {
		for {
			stream, err := s.quic.AcceptUniStream(context.Background())
			if err != nil {
				return
			}
			s.tasks.Go(func() {
				defer stream.ReleaseStreamCredit()
				defer s.opts.Panics.Recover(func(error) { s.Reset() })
				s.punish(s.readStream(stream))
			})
		}
	})
}

// sendControl never waits, since quic-go buffers a packet's worth, which is more than we ever send.
func (s *session) sendControl(data []byte) {
	if s.control != nil {
		_, _ = s.control.Write(data) // A peer that misses a GOAWAY is closed on all the same.
	}
}

// punish closes the connection if err is a breach that calls for that.
func (s *session) punish(err error) {
	if breach, ok := errors.AsType[*connError](err); ok {
		s.breach.CompareAndSwap(nil, breach)
		s.closeWith(breach.code, breach.reason)
	}
}

// pause reports false if the connection ends first.
func (s *session) pause(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-s.quic.Context().Done():
		return false
	}
}

// await reports false if the connection ends first.
func (s *session) await(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	case <-s.quic.Context().Done():
		return false
	}
}

// whyClosed is for a connection that has ended.
func (s *session) whyClosed() error {
	if breach := s.breach.Load(); breach != nil {
		return breach
	}
	return context.Cause(s.quic.Context())
}

func (s *session) readStream(stream *quic.ReceiveStream) error {
	frames := &frameReader{src: stream}
	defer frames.release()
	kind, err := quicvarint.Read(frames)
	switch {
	case err != nil:
		return nil // A stream may end before it has a type.
	case kind > streamDecoder:
		stream.CancelRead(quic.StreamErrorCode(codeStreamCreationError))
		return nil
	case kind == streamPush && s.peerGoingAway != nil:
		return &connError{codeIDError, "no push was allowed"}
	case kind == streamPush || s.opened[kind].Swap(true):
		return &connError{codeStreamCreationError, "a stream of this type is not allowed"}
	case kind == streamControl:
		err = s.readControl(frames)
	default:
		err = readTableStream(frames, kind)
	}
	if _, wasReset := peerReset(err); wasReset || errors.Is(err, io.EOF) {
		return &connError{codeClosedCriticalStream, "a critical stream was closed"}
	}
	return err
}

// readTableStream drops QPACK's instructions. An encoder may only confirm that the table is empty.
func readTableStream(frames *frameReader, kind uint64) error {
	const setCapacityToZero = 0x20
	for {
		if err := frames.fill(); err != nil {
			return err
		}
		if kind == streamEncoder && slices.ContainsFunc(frames.data, func(b byte) bool { return b != setCapacityToZero }) {
			return &connError{codeEncoderStreamError, "there is no dynamic table"}
		}
		frames.data = nil
	}
}

func (s *session) readControl(frames *frameReader) error {
	kind, length, err := frames.head()
	switch {
	case err != nil:
		return err
	case kind != frameSettings:
		return &connError{codeMissingSettings, "the control stream does not start with SETTINGS"}
	case length > smallBuffer:
		return &connError{codeExcessiveLoad, "SETTINGS is too long"}
	}
	payload, err := frames.payload(length)
	if err == nil {
		err = s.applySettings(payload)
	}
	for err == nil {
		err = s.readControlFrame(frames)
	}
	return err
}

func (s *session) applySettings(payload []byte) error {
	seen := make(map[uint64]bool)
	for pairs := bytes.NewReader(payload); pairs.Len() > 0; {
		id, idErr := quicvarint.Read(pairs)
		value, valueErr := quicvarint.Read(pairs)
		onlyInHTTP2 := id == 0 || id >= 2 && id <= 5
		switch {
		case idErr != nil || valueErr != nil:
			return &connError{codeFrameError, "SETTINGS ends within a setting"}
		case seen[id], onlyInHTTP2, id == settingExtendedConnect && value > 1:
			return &connError{codeSettingsError, "a setting is repeated or invalid"}
		case id == settingExtendedConnect:
			s.extendedConnect = value == 1
		}
		seen[id] = true
	}
	close(s.settled)
	return nil
}

// readControlFrame reads a frame after SETTINGS. Each of those holds one number.
func (s *session) readControlFrame(frames *frameReader) error {
	const maxNumberSize = 8
	isClient := s.peerGoingAway != nil
	kind, length, err := frames.next()
	if err != nil {
		return err
	}
	if kind != frameGoAway && kind != frameCancelPush && (kind != frameMaxPushID || isClient) {
		return errUnexpected
	}
	payload, err := frames.payload(min(length, maxNumberSize))
	if err != nil {
		return err
	}
	id, size, err := quicvarint.Parse(payload)
	switch {
	case err != nil || uint64(size) != length:
		return &connError{codeFrameError, "a frame has the wrong length"}
	case kind == frameCancelPush:
		return &connError{codeIDError, "there is no such push"}
	case kind == frameGoAway && isClient:
		return s.peerGoingAway(id)
	}
	return nil
}

// newAlarm calls ring after d, unless d is zero, for which it returns nil.
func newAlarm(d time.Duration, ring func()) *time.Timer {
	if d <= 0 {
		return nil
	}
	return time.AfterFunc(d, ring)
}

func stopAlarm(alarm *time.Timer) {
	if alarm != nil {
		alarm.Stop()
	}
}
