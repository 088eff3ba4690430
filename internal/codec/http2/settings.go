package http2

import (
	"math"

	"golang.org/x/net/http2"
)

const defaultTableSize = 4096

// peerSettings are those of the peer's SETTINGS that we act on.
type peerSettings struct {
	received        bool
	maxStreams      uint32
	streamWindow    int64
	extendedConnect bool
}

func defaultPeerSettings() peerSettings {
	return peerSettings{maxStreams: math.MaxUint32, streamWindow: defaultWindow}
}

// queueSettings opens our half of the connection.
func (c *conn) queueSettings(own ...http2.Setting) {
	_ = c.framer.WriteSettings(append(own,
		http2.Setting{ID: http2.SettingHeaderTableSize, Val: c.opts.HTTP2.HPACKTableSize},
		http2.Setting{ID: http2.SettingInitialWindowSize, Val: uint32(c.flow.firstWindow)},
	)...)
	if extra := c.flow.connWindow - defaultWindow; extra > 0 {
		c.queueWindowUpdate(0, extra)
	}
}

func (c *conn) handleSettings(f *http2.SettingsFrame) error {
	if f.IsAck() {
		c.block.limitTable(c.opts.HTTP2.HPACKTableSize)
		return nil
	}
	// A new window size visits every stream, so one frame may not hold thousands of them.
	const maxSettings = 64
	if f.NumSettings() > maxSettings {
		return floodError("settings in one frame")
	}
	if err := f.ForeachSetting(c.applySetting); err != nil {
		return err
	}
	c.peer.received = true
	c.out.replies++
	_ = c.framer.WriteSettingsAck()
	c.side.settingsChanged()
	return nil
}

func (c *conn) applySetting(setting http2.Setting) error {
	if setting.Valid() != nil {
		code := http2.ErrCodeProtocol
		if setting.ID == http2.SettingInitialWindowSize {
			code = http2.ErrCodeFlowControl
		}
		return &connError{code, setting.ID.String() + " is out of range"}
	}
	switch setting.ID {
	case http2.SettingHeaderTableSize:
		c.encoder.limitTable(setting.Val)
	case http2.SettingMaxConcurrentStreams:
		c.peer.maxStreams = setting.Val
	case http2.SettingInitialWindowSize:
		return c.resizeSendWindows(int64(setting.Val))
	case http2.SettingEnableConnectProtocol:
		c.peer.extendedConnect = setting.Val == 1
	}
	return nil
}
