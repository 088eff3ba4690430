package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func connectionsList() []extension.Extension {
	return []extension.Extension{}
}
